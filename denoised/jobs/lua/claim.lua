-- Move jobs from a model's queues to a worker, each in one step with its lease: a death loses none.
-- Returns {id, execution, queue, format, payload, finished images, must run alone, scratch} for each.

local MOST_PASSED_OVER = 256  -- Of one queue's jobs that are for other workers; it bounds the time of a claim.

local claimed, alone = {}, false

local function last_offered(job, need) return tonumber(call('ZSCORE', key.offered(job.version), need)) or 0 end

-- What the job needs and this worker lacks: its kind and its name.
local function lacking(job)
  if job.table and not args.tables[job.table] then return 'table', job.table end
  if not job.precision or job.precision == args.precision then return nil end
  -- With no picture finished and no worker left of its precision, a job starts again in this one.
  local may_change = not job.precision_asked and not job.ready:find('1')
  if may_change and now - last_offered(job, job.precision) > LEASE_MS / 1000 then return nil end
  return 'precision', job.precision
end

local function has_waited_in_vain(job, need)
  local serving_since = tonumber(call('HGET', key.worker(args.worker), 'since')) or now
  return now - math.max(last_offered(job, need), serving_since) > args.patience_seconds
end

-- Returns how many images the worker has gained, or nil if the job is left for another.
local function take(id, queue, version)
  local job = load_job(id)
  if not job or job.origin ~= queue or job.expires or job.execution then
    call('LREM', key.queue(queue), 1, id)
    call('ZREM', key.by_size(queue), id)
    return 0
  end
  local kind, need = lacking(job)
  if kind then
    if not has_waited_in_vain(job, need) then return nil end
    end_job(job, 'failed', string.format('it needs the %s %s, which no worker has any more', kind, need))
    return 0
  end
  alone = job.losses >= ALONE_AFTER_LOSSES
  dequeue(job)
  local execution = args.nonce .. #claimed
  local lease = key.lease(id .. ':' .. execution)
  call('HSET', lease, 'id', execution, 'job_id', id, 'worker_name', args.worker, 'created_at', now, 'last_heartbeat', now)
  call('PEXPIRE', lease, LEASE_MS)
  call('ZADD', key.started(queue), '+inf', id .. ':' .. execution)  -- Or RQ's own reaper would fail a long job.
  call('HSET', key.job(id), 'status', 'started', 'execution', execution, 'worker_name', args.worker,
    'precision', args.precision)
  if call('HDEL', key.job(id), 'same_attempt') == 0 then call('HINCRBY', key.job(id), 'attempts', 1) end
  if not job.started then
    call('HSET', key.job(id), 'started', now, 'started_at', args.stamp)
    observe('wait', now - (job.created or now))
  end
  call('ZADD', key.queues_of(version), now, queue)
  announce(job, 'moved')
  claimed[#claimed + 1] = {
    id, execution, queue, job.format or '', job.data or '', job.ready, alone and 1 or 0,
    call('HGETALL', key.scratch(id)),
  }
  return select(2, job.ready:gsub('0', ''))
end

local function a_peer_is_idle(version)
  for name in pairs(select(3, live_crew(version))) do
    if name ~= args.worker and call('HGET', key.worker(name), 'state') == 'idle' then return true end
  end
  return false
end

local function take_oldest(queue, version, room)
  local passed_over = 0
  while room > 0 and not alone and passed_over < MOST_PASSED_OVER do
    local id = call('LINDEX', key.queue(queue), passed_over)
    if not id then return end
    local images = take(id, queue, version)
    if images then room = room - images else passed_over = passed_over + 1 end
  end
end

local function take_shortest(queue, version, most_work)
  for _, id in ipairs(call('ZRANGEBYSCORE', key.by_size(queue), 0, '(' .. most_work + 1, 'LIMIT', 0, MOST_PASSED_OVER)) do
    if take(id, queue, version) then return end
  end
end

for _, version in ipairs(args.versions) do
  local leaves_work = a_peer_is_idle(version)
  for _, queue in ipairs(call('ZRANGE', key.queues_of(version), 0, -1)) do
    if alone then break end
    local appetite, before = args.appetites[queue] or args.newcomer, #claimed
    take_oldest(queue, version, leaves_work and appetite.needed or appetite.room)
    if #claimed == before and appetite.short > 0 then take_shortest(queue, version, appetite.short) end
  end
end

local state = (args.busy or #claimed > 0) and 'busy' or 'idle'
local known = call('HGET', key.worker(args.worker), 'state')
if known and known ~= state then call('HSET', key.worker(args.worker), 'state', state) end
return claimed
