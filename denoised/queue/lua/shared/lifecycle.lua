-- A job's changes of state.

local ALONE_AFTER_LOSSES, FAIL_AFTER_LOSSES = 2, 5
local ENDED = {finished = true, failed = true, canceled = true}

local function observe(name, seconds)
  count(string.format('%s:%d', name, math.ceil(math.log(math.max(seconds, 2 ^ -6)) / math.log(2))))
  count(name .. ':sum', math.max(seconds, 0))
end

-- Enter the job wherever its state says that it belongs, RQ's list aside. Doing so twice changes nothing.
local function register(job)
  call('ZADD', key.all_jobs, 0, job.id)
  call('ZADD', key.owned(job.owner), job.created, job.id)
  call('SADD', key.all_queues, key.queue(job.origin))
  if job.expires then
    call('ZADD', key.expiring, job.expires, job.id)
    call('ZADD', key[job.status](job.origin), job.expires, job.id)
  else
    call('ZADD', key.queues_of(job.version), 'NX', 0, job.origin)
    call('ZADD', key.last_seen, 'NX', now, job.version)
    if job.execution then
      -- With any other score, RQ's own reaper would fail a long job.
      call('ZADD', key.started(job.origin), '+inf', job.id .. ':' .. job.execution)
    else
      call('ZADD', key.line(job.origin), job.ticket, job.id)
      call('ZADD', key.by_size(job.origin), work_left(job) + job.created / 1e10, job.id)  -- Equal sizes go by arrival.
    end
  end
  recharge(job)
end

local function next_ticket(job)
  return math.max(call('HINCRBY', key.tally(job.origin), 'accepted', work_of(job) + 1) - work_of(job) - 1, 0)
end

local function enqueue(job, push)
  set(job, {status = 'queued'})
  call(push, key.queue(job.origin), job.id)
  register(job)
  call('PUBLISH', WAKE, '')
end

local function dequeue(id, queue)
  call('LREM', key.queue(queue), 1, id)
  call('ZREM', key.line(queue), id)
  call('ZREM', key.by_size(queue), id)
end

-- The job's `execution` field is the fence: once it is gone, its worker can commit nothing.
local function revoke(job)
  local execution = job.id .. ':' .. job.execution
  call('DEL', key.lease(execution))
  call('ZREM', key.started(job.origin), execution)
  unset(job, 'execution', 'waiting_for')
end

local function hand_back(job, uses_attempt)
  revoke(job)
  if not uses_attempt then set(job, {same_attempt = 1}) end
  enqueue(job, 'LPUSH')
  announce(job.id, 'moved')
end

local function end_job(job, status, reason)
  if job.expires then return end
  if job.execution then revoke(job) else dequeue(job.id, job.origin) end
  call('DEL', key.previews(job.id))
  -- A failed job keeps its inputs, for `rq requeue`.
  drop_files(job.id, function(name) return name:find('^state:') or (status ~= 'failed' and not tonumber(name)) end)
  local bytes, memory = measure(job, call('HVALS', key.files(job.id)))
  set(job, {
    status = status, outcome = status, error = reason or '', bytes = bytes, memory = memory,
    ended = now, ended_at = args.stamp, expires = now + job.result_ttl,
  })
  register(job)
  if status == 'failed' then record_failure(job) end
  if job.webhook then queue_delivery(job) end
  count('jobs:' .. status)
  count('account:' .. job.owner .. ':' .. status)
  if job.started then observe('run', now - job.started) end
  announce(job.id, 'ended')
end

-- Everything of an ended job, or what is left of one whose hash is gone or unreadable.
local function remove(id, job)
  local known = job or stored_charge(id)
  if known then
    call('DEL', key.job(id), key.results(id))
    call('ZREM', key.owned(known.owner), id)
    if call('ZSCORE', key.line(known.origin), id) then dequeue(id, known.origin) end
    for status in pairs(ENDED) do call('ZREM', key[status](known.origin), id) end
    if type(known.replay) == 'string' and call('GET', key.replay(known.replay)) == id then
      call('DEL', key.replay(known.replay))
    end
    announce(id, 'ended')
  end
  local places = call('HVALS', key.files(id))
  call('DEL', key.files(id), key.previews(id))
  discard_unnamed(id, places)
  call('ZREM', key.all_jobs, id)
  call('ZREM', key.expiring, id)
  set_charge(id, nil)
end

-- After `rq requeue`, which has already put it in RQ's list. It keeps the images that it has.
local function reopen(job)
  unset(job, 'expires', 'ended', 'outcome', 'error', 'webhook_id', 'webhook_status', 'webhook_attempts', 'webhook_error')
  set(job, {ticket = next_ticket(job), losses = 0})
  call('ZREM', key.expiring, job.id)
  call('ZREM', key.failed(job.origin), job.id)
  call('DEL', key.results(job.id))
  register(job)
  call('PUBLISH', WAKE, '')
end

-- A job ends once, though RQ lets one be cancelled afterwards.
local function restore_outcome(job)
  local outcome = ENDED[job.outcome] and job.outcome or job.ready:find('0') and 'failed' or 'finished'
  if ENDED[job.status] then call('ZREM', key[job.status](job.origin), job.id) end
  set(job, {status = outcome, outcome = outcome})
  register(job)
end

-- RQ's tools change only RQ's fields and keys. Whichever script next loads the job does the rest, so loading can
-- end, reopen or remove it.
local function load_job(id)
  local job = read_job(id)
  if not job then
    if call('HEXISTS', key.charges, id) == 1 then remove(id) end
  elseif job.expires and job.status == 'queued' then
    reopen(job)
  elseif job.expires and (job.status ~= job.outcome or not ENDED[job.status]) then
    restore_outcome(job)
  elseif not job.expires and ENDED[job.status] then
    local is_cut_short = job.status == 'finished' and job.ready:find('0')
    local status = is_cut_short and 'failed' or job.status
    end_job(job, status, status == 'failed' and (job.error or 'it was ended from outside, in Redis') or nil)
  elseif not job.expires and job.status ~= (job.execution and 'started' or 'queued') then
    set(job, {status = job.execution and 'started' or 'queued'})
  end
  return job
end

local function load_owned()
  local job = load_job(args.id)
  if not job or has_expired(job) then return nil end
  -- Digests are compared, so the time taken says nothing about the token.
  local by_token = args.token and redis.sha1hex(args.token) == redis.sha1hex(job.token)
  if by_token or job.owner == args.owner then return job end
end

local function load_replay(name)
  local job = name and load_job(call('GET', key.replay(name)) or '')
  return job and not has_expired(job) and job
end
