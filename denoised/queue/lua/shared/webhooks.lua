-- A webhook is delivered by an ordinary RQ job. It carries a copy of ours, which may expire before the last retry.

local function queue_delivery(job)
  local id = string.format('webhook-%s-%d', job.id, call('HINCRBY', key.job(job.id), 'endings', 1))
  set(job, {webhook_id = id, webhook_status = 'pending', webhook_attempts = 0, webhook_error = ''})
  local arguments = cjson.encode({delivery_id = id, target = job.webhook, job = view(job)})
  local delivery = cjson.decode(DELIVERY)
  for name, value in pairs(delivery.fields) do call('HSET', key.job(id), name, value) end
  call('HSET', key.job(id), 'data', string.format('["%s",null,[],%s]', delivery.func, arguments),
    'description', 'the webhook of job ' .. job.id, 'created_at', args.stamp, 'enqueued_at', args.stamp)
  call('SADD', key.all_queues, key.queue(delivery.fields.origin))
  call('RPUSH', key.queue(delivery.fields.origin), id)
end
