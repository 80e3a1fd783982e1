-- Move jobs from a version's queues to a worker, each in one step with its lease: a death loses none.
-- Returns {id, execution, queue, format, payload, finished images, must run alone, scratch} for each.

local claimed, alone = {}, false

local function take(id, queue)
  local job = load_job(id)
  if not job or job.origin ~= queue or job.expires or job.execution then
    call('LREM', key.queue(queue), 1, id)
    call('ZREM', key.by_size(queue), id)
    return 0
  end
  alone = job.losses >= ALONE_AFTER_LOSSES
  dequeue(job)
  local execution = args.nonce .. #claimed
  local lease = key.lease(id .. ':' .. execution)
  call('HSET', lease, 'id', execution, 'job_id', id, 'worker_name', args.worker, 'created_at', now, 'last_heartbeat', now)
  call('PEXPIRE', lease, LEASE_MS)
  call('ZADD', key.started(queue), '+inf', id .. ':' .. execution)  -- Or RQ's own reaper would fail a long job.
  call('HSET', key.job(id), 'status', 'started', 'execution', execution, 'worker_name', args.worker)
  if call('HDEL', key.job(id), 'same_attempt') == 0 then call('HINCRBY', key.job(id), 'attempts', 1) end
  if not job.started then
    call('HSET', key.job(id), 'started', now, 'started_at', args.stamp)
    observe('wait', now - (job.created or now))
  end
  call('ZADD', key.queues_of(args.version), now, queue)
  announce(job, 'moved')
  claimed[#claimed + 1] = {
    id, execution, queue, job.format or '', job.data or '', job.ready, alone and 1 or 0,
    call('HGETALL', key.scratch(id)),
  }
  return select(2, job.ready:gsub('0', ''))
end

local a_peer_is_idle = false
for name in pairs(select(3, live_crew(args.version))) do
  a_peer_is_idle = a_peer_is_idle or (name ~= args.worker and call('HGET', key.worker(name), 'state') == 'idle')
end

for _, queue in ipairs(call('ZRANGE', key.queues_of(args.version), 0, -1)) do
  if alone then break end
  local appetite = args.appetites[queue] or args.newcomer
  local room, before = a_peer_is_idle and appetite.needed or appetite.room, #claimed
  while room > 0 and not alone do
    local head = call('LINDEX', key.queue(queue), 0)
    if not head then break end
    room = room - take(head, queue)
  end
  if #claimed == before and appetite.short > 0 then
    local short = call('ZRANGEBYSCORE', key.by_size(queue), 0, '(' .. appetite.short + 1, 'LIMIT', 0, 1)[1]
    if short then take(short, queue) end
  end
end

local state = (args.busy or #claimed > 0) and 'busy' or 'idle'
local known = call('HGET', key.worker(args.worker), 'state')
if known and known ~= state then call('HSET', key.worker(args.worker), 'state', state) end
return claimed
