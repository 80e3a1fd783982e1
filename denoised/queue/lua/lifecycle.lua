-- A job's changes of state, shared by every script. Arguments arrive as one JSON object, then any files.

local call = redis.call
local args = cjson.decode(ARGV[1])
local clock = call('TIME')
local now = clock[1] + clock[2] / 1e6  -- Redis's clock is the only one that all hosts share.

local ALONE_AFTER_LOSSES, FAIL_AFTER_LOSSES = 2, 5
local JOB_OVERHEAD_BYTES = 2048
local UNEVICTABLE = 'firm'  -- The field of key.usage for bytes that cannot be evicted. Its name is stored.

local function as_table(flat)
  local fields = {}
  for i = 1, #flat, 2 do fields[flat[i]] = flat[i + 1] end
  return fields
end

-- The defaults let even a foreign entry in one of our queues be failed in the usual way.
local function load_job(id)
  local job = as_table(call('HGETALL', key.job(id)))
  if not job.status then return nil end
  job.id, job.owner, job.ready, job.origin = id, job.owner or '', job.ready or '', job.origin or ''
  for _, name in ipairs({'total', 'done', 'bytes', 'ticket', 'losses'}) do job[name] = tonumber(job[name]) or 0 end
  return job
end

local function has_expired(job) return job.expires and tonumber(job.expires) <= now end

local function load_owned()
  local job = load_job(args.id)
  if not job or has_expired(job) then return nil end
  -- Digests are compared, so the time taken says nothing about the token.
  local by_token = args.token and job.token and redis.sha1hex(args.token) == redis.sha1hex(job.token)
  if by_token or job.owner == args.owner then return job end
end

local function load_replay(name)
  local job = name and load_job(call('GET', key.replay(name)) or '')
  return job and not has_expired(job) and job
end

local function work_left(job) return job.total - job.done end
local function count(name, by) call('HINCRBYFLOAT', key.counters, name, by or 1) end
local function announce(job, what) call('PUBLISH', CHANGES, what .. ' ' .. job.id) end

local function observe(name, seconds)
  count(string.format('%s:%d', name, math.ceil(math.log(math.max(seconds, 2 ^ -6)) / math.log(2))))
  count(name .. ':sum', seconds)
end

local function enqueue(job, push)
  call('HSET', key.job(job.id), 'status', 'queued')
  call(push, key.queue(job.origin), job.id)
  call('ZADD', key.line(job.origin), job.ticket, job.id)
  call('ZADD', key.by_size(job.origin), work_left(job) + now / 1e10, job.id)  -- Equal sizes go by arrival.
  call('HINCRBY', key.tally(job.origin), 'waiting', work_left(job))
  call('PUBLISH', WAKE, '')
end

local function dequeue(job)
  call('LREM', key.queue(job.origin), 1, job.id)
  call('ZREM', key.line(job.origin), job.id)
  call('ZREM', key.by_size(job.origin), job.id)
  call('HINCRBY', key.tally(job.origin), 'waiting', 0 - work_left(job))
end

-- The job's `execution` field is the fence: once it is gone, its worker can write nothing.
local function revoke(job)
  local execution = job.id .. ':' .. job.execution
  call('DEL', key.lease(execution))
  call('ZREM', key.started(job.origin), execution)
  call('HDEL', key.job(job.id), 'execution')
end

local function hand_back(job, uses_attempt)
  revoke(job)
  if not uses_attempt then call('HSET', key.job(job.id), 'same_attempt', 1) end
  enqueue(job, 'LPUSH')
  announce(job, 'moved')
end

local function charge(job, name, amount)
  call('HINCRBY', key.usage, name, amount)
  call('HINCRBY', key.usage, name .. ':' .. job.owner, amount)
end

-- An ended job may be evicted once all its images have been downloaded, or if it was cancelled with none.
local function offer_for_eviction(job)
  if job.expires and job.fetched == job.ready and (job.status == 'canceled' or job.ready:find('1')) then
    if call('ZADD', key.fetched, 'NX', now, job.id) == 1 then charge(job, UNEVICTABLE, 0 - job.bytes) end
  end
end

local function end_job(job, status, reason)
  if job.expires then return end
  if job.execution then revoke(job) else dequeue(job) end
  local bytes = JOB_OVERHEAD_BYTES
  for _, index in ipairs(call('HKEYS', key.images(job.id))) do
    bytes = bytes + call('HSTRLEN', key.images(job.id), index)
  end
  call('DEL', key.scratch(job.id))
  call('HINCRBY', key.usage, 'bytes', bytes - job.bytes)
  charge(job, UNEVICTABLE, bytes - job.bytes)
  charge(job, 'work', 0 - job.total)
  call('HINCRBY', key.tally(job.origin), 'unfinished', 0 - work_left(job))

  job.status, job.bytes, job.expires = status, bytes, now + (tonumber(job.result_ttl) or 0)
  call('HSET', key.job(job.id), 'status', status, 'bytes', bytes, 'error', reason or '',
    'ended', now, 'ended_at', args.stamp, 'expires', job.expires)
  call('ZADD', key[status](job.origin), job.expires, job.id)
  call('ZADD', key.expiring, job.expires, job.id)
  offer_for_eviction(job)
  count('jobs:' .. status)
  if job.started then observe('run', now - job.started) end
  announce(job, 'ended')
end

local function remove(id)
  call('ZREM', key.expiring, id)
  local was_unevictable, job = call('ZREM', key.fetched, id) == 0, load_job(id)
  if not job then return end
  if was_unevictable then charge(job, UNEVICTABLE, 0 - job.bytes) end
  call('DEL', key.job(id), key.images(id))
  call('ZREM', key[job.status](job.origin), id)
  call('ZREM', key.owned(job.owner), id)
  call('HINCRBY', key.usage, 'bytes', 0 - job.bytes)
  if job.replay and call('GET', key.replay(job.replay)) == id then call('DEL', key.replay(job.replay)) end
end

local function live_workers(version)
  local workers = as_table(call('HGETALL', key.rates(version)))
  local size, rate = 0, 0
  for name, its_rate in pairs(workers) do
    if call('EXISTS', key.worker(name)) == 1 then size, rate = size + 1, rate + its_rate else workers[name] = nil end
  end
  return size, rate, workers
end

-- What a worker must have to draw the job, besides its version.
local function needs(job)
  local function need(name, wanted)
    local offered_at = tonumber(call('ZSCORE', key.offered(job.version), name)) or 0
    return {name = name, wanted = wanted .. name, offered_at = offered_at, is_offered = now - offered_at < LEASE_MS / 1000}
  end
  local all = {}
  if job.table then all[#all + 1] = need(job.table, 'a worker whose calibration has the table ') end
  if job.precision then
    local precision = need(job.precision, 'a worker with DENOISED_PRECISION=')
    -- With no picture finished and no worker left of its precision, a job starts again in another.
    if precision.is_offered or job.precision_asked or job.ready:find('1') then all[#all + 1] = precision end
  end
  return all
end
