-- A job's hash, read with no trust in its contents. `ready` has a digit for each image: 0 undrawn, 1 drawn, 2 withheld.

local REQUIRED = {'owner', 'version', 'origin', 'description', 'token', 'created', 'total'}
local TIMES = {'created', 'started', 'ended', 'expires', 'previewed', 'preview_until'}
local COUNTS = {'total', 'done', 'reserved', 'bytes', 'memory', 'ticket', 'losses', 'attempts', 'result_ttl'}
local MOST_WEIGHT = 1000

-- nil if it is gone, is not one of ours, or has lost a field that nothing can replace.
local function read_job(id)
  local job = as_table(call('HGETALL', key.job(id)))
  if job.format ~= JOB_FORMAT or not (job.ready or ''):find('^[012]+$') then return nil end
  for _, name in ipairs(TIMES) do job[name] = number(job[name]) end
  for _, name in ipairs(REQUIRED) do
    if not job[name] then return nil end
  end
  for _, name in ipairs(COUNTS) do job[name] = math.floor(number(job[name]) or 0) end
  job.weight = math.min(number(job.weight) or 1, MOST_WEIGHT)
  job.id, job.done = id, math.min(job.done, job.total)
  return job
end

local function set(job, fields)
  local flat = {}
  for name, value in pairs(fields) do job[name], flat[#flat + 1], flat[#flat + 2] = value, name, value end
  call('HSET', key.job(job.id), unpack(flat))
end

local function unset(job, ...)
  for _, name in ipairs({...}) do job[name] = nil end
  call('HDEL', key.job(job.id), ...)
end

-- Work is counted in evaluations at the model's own size.
local function work_of(job) return math.ceil(job.total * job.weight) end
local function work_left(job) return math.ceil((job.total - job.done) * job.weight) end
local function has_expired(job) return job.expires and job.expires <= now end
local function announce(id, what) call('PUBLISH', CHANGES, what .. ' ' .. id) end
