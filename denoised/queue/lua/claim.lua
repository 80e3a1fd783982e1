-- Move jobs from a model's queues to a worker, each in one step with its lease: a death loses none.
-- Returns {id, execution, queue, request, finished images, must run alone, store, files} for each.

local MOST_TRIED = 256  -- Of one queue's entries. Some are for other workers, or dead; this bounds the time of a claim.

local claimed, alone = {}, false

-- The first of the job's needs that this worker does not meet.
local function unmet_need(job)
  for _, need in ipairs(needs(job)) do
    if not args.meets[need.name] then return need end
  end
end

local function has_waited_in_vain(job, need)
  local serving_since = number(call('HGET', key.worker(args.worker), 'since')) or now
  return now - math.max(need.offered_at, serving_since) > args.patience_seconds
end

-- Returns how many images the worker has gained, or nil if the job is left for another.
local function take(id, queue, version)
  local job = load_job(id)
  if not job or job.origin ~= queue or job.expires or job.execution then
    dequeue(id, queue)
    return 0
  end
  local need = unmet_need(job)
  if need then
    if not has_waited_in_vain(job, need) then return nil end
    end_job(job, 'failed', 'it waited too long for ' .. need.wanted)
    return 0
  end
  alone = job.losses >= ALONE_AFTER_LOSSES
  dequeue(id, queue)
  local execution = args.nonce .. #claimed
  local lease = key.lease(id .. ':' .. execution)
  call('HSET', lease, 'id', execution, 'job_id', id, 'worker_name', args.worker, 'created_at', now, 'last_heartbeat', now)
  call('PEXPIRE', lease, LEASE_MS)
  set(job, {
    status = 'started', execution = execution, worker_name = args.worker, precision = args.precision,
    attempts = job.attempts + (job.same_attempt and 0 or 1), started_at = args.stamp,
  })
  unset(job, 'same_attempt')
  if not job.started then
    set(job, {started = now})
    observe('wait', now - job.created)
  end
  register(job)
  call('ZADD', key.queues_of(version), now, queue)
  announce(id, 'moved')
  claimed[#claimed + 1] = {
    id, execution, queue, job.description, job.ready, alone and 1 or 0, job.store or REDIS_STORE,
    call('HGETALL', key.files(id)),
  }
  return select(2, job.ready:gsub('0', ''))
end

local function a_peer_is_idle(version)
  for name in pairs(select(3, live_workers(version))) do
    if name ~= args.worker and call('HGET', key.worker(name), 'state') == 'idle' then return true end
  end
  return false
end

local function take_oldest(queue, version, room)
  local passed_over = 0
  for _ = 1, MOST_TRIED do
    local id = room > 0 and not alone and call('LINDEX', key.queue(queue), passed_over)
    if not id then return end
    local images = isolated(take, id, queue, version)
    if images then room = room - images else passed_over = passed_over + 1 end
  end
end

local function take_shortest(queue, version, most_work)
  for _, id in ipairs(call('ZRANGEBYSCORE', key.by_size(queue), 0, '(' .. most_work + 1, 'LIMIT', 0, MOST_TRIED)) do
    if isolated(take, id, queue, version) then return end
  end
end

local is_suspended = call('EXISTS', key.suspended) == 1
for _, version in ipairs(is_suspended and {} or args.versions) do
  local leaves_work = a_peer_is_idle(version)
  for _, queue in ipairs(call('ZRANGE', key.queues_of(version), 0, -1)) do
    if alone then break end
    local limits, before = args.limits[queue] or args.newcomer, #claimed
    take_oldest(queue, version, leaves_work and limits.to_fill_batch or limits.to_hold)
    if #claimed == before and limits.short_work > 0 then take_shortest(queue, version, limits.short_work) end
  end
end

local state = (args.busy or #claimed > 0) and 'busy' or is_suspended and 'suspended' or 'idle'
local known = call('HGET', key.worker(args.worker), 'state')
if known and known ~= state then call('HSET', key.worker(args.worker), 'state', state) end
return claimed
