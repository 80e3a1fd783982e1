-- A webhook is delivered by an ordinary RQ job. It carries a copy of ours, which may expire before the last retry.

local function queue_delivery(job)
  local id = string.format('webhook-%s-%d', job.id, call('HINCRBY', key.job(job.id), 'endings', 1))
  set(job, {webhook_id = id, webhook_status = 'pending', webhook_attempts = 0, webhook_error = ''})
  local arguments = cjson.encode({delivery_id = id, target = job.webhook, job = view(job)})
  local delivery = cjson.decode(DELIVERY)
  for name, value in pairs(delivery.fields) do call('HSET', key.job(id), name, value) end
  call('HSET', key.job(id), 'data', string.format('["%s",null,[],%s]', delivery.func, arguments),
    'description', 'the webhook of job ' .. job.id, 'created_at', args.stamp, 'enqueued_at', args.stamp)
  call('ZADD', key.all_jobs, 0, id)
  set_charge(id, {owner = job.owner, origin = '', memory = RECORD_BYTES + #arguments})
  call('SADD', key.all_queues, key.queue(delivery.fields.origin))
  call('RPUSH', key.queue(delivery.fields.origin), id)
end

local function release_delivery(id)
  call('ZREM', key.all_jobs, id)
  set_charge(id, nil)
end

-- For one that RQ has given up or that has been deleted. In the slow queue, its id has a suffix.
local function mend_delivery(id, job_id)
  local status = call('HGET', key.job(id .. SLOW_SUFFIX), 'status') or call('HGET', key.job(id), 'status')
  if status then call('ZADD', key.all_jobs, 0, id) else release_delivery(id) end
  if status and status ~= 'failed' and status ~= 'canceled' then return end
  local job = read_job(job_id)
  if job and job.webhook_id == id and job.webhook_status == 'pending' then
    set(job, {webhook_status = 'failed', webhook_error = 'its delivery was removed, or lost its worker'})
  end
end

-- A receiver is slow once its answers have been late by enough in all: those of one path, or of several.
local PROMPT_SECONDS, LATE_SECONDS, LATE_PATHS, REMEMBERED_SECONDS = 0.5, 2, 3, 600

local function lateness(receiver, path) return number(call('HGET', key.lateness(receiver), path)) or 0 end

local function is_slow(receiver, path)
  return lateness(receiver, path) >= LATE_SECONDS or lateness(receiver, 'all') >= LATE_PATHS * LATE_SECONDS
end

local function note_duration(receiver, path, seconds)
  if seconds <= PROMPT_SECONDS or is_slow(receiver, path) then return end
  local late = math.min(seconds - PROMPT_SECONDS, LATE_SECONDS)
  call('HINCRBYFLOAT', key.lateness(receiver), path, late)
  call('HINCRBYFLOAT', key.lateness(receiver), 'all', late)
  call('EXPIRE', key.lateness(receiver), REMEMBERED_SECONDS, 'NX')
end
