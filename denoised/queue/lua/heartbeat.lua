-- Keep a worker, its cards and its leases alive. Returns the versions whose tokenizers Redis lacks.

local worker = key.worker(args.worker)
for name, value in pairs(args.details) do call('HSET', worker, name, value) end
call('HSET', worker, 'format', JOB_FORMAT)
call('HSETNX', worker, 'state', 'idle')
call('HSETNX', worker, 'since', now)
call('PEXPIRE', worker, LEASE_MS)
call('SADD', key.all_workers, worker)

local queues, lacking = {}, {}
for version, offer in pairs(args.offers) do
  call('HSET', key.cards, version, offer.card)
  if call('STRLEN', key.tokenizers(version)) ~= offer.tokenizer_bytes then lacking[#lacking + 1] = version end
  call('HSET', worker, 'card:' .. version, offer.card)
  for _, need in ipairs(offer.meets) do call('ZADD', key.offered(version), now, need) end
  call('ZADD', key.first_seen, 'NX', now, version)
  call('ZADD', key.last_seen, now, version)
  call('HSET', key.rates(version), args.worker, offer.rate)
  for _, queue in ipairs(call('ZRANGE', key.queues_of(version), 0, -1)) do
    call('SADD', key.workers_of(queue), worker)
    queues[#queues + 1] = queue
  end
end
call('HSET', worker, 'queues', table.concat(queues, ','))

-- A lease that lapsed while Redis was away is still good, unless the job has moved on.
for id, execution in pairs(args.leases) do
  if call('HGET', key.job(id), 'execution') == execution then
    local lease = key.lease(id .. ':' .. execution)
    call('HSET', lease, 'last_heartbeat', now)
    call('HSETNX', lease, 'created_at', now)
    call('PEXPIRE', lease, LEASE_MS)
  end
end
return lacking
