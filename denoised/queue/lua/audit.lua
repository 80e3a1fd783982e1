-- Mend what RQ's tools, or anything else, have changed in Redis behind our back. Each call mends a bounded part.

local JOBS_PER_STEP, KEYS_PER_STEP, MOST_MENDED = 100, 300, 1000

local function mend(id)
  local delivered_job = id:match('^webhook%-(%x+)%-%d+$')
  if delivered_job then return mend_delivery(id, delivered_job) end
  local job = load_job(id)
  if job then register(job) else remove(id) end
  return job
end

-- RQ's list and our line hold the same jobs, until one is emptied, deleted, cancelled or requeued.
-- Only then are they read whole.
local function mend_queue(queue)
  local listed, differing = {}, {}
  for _, id in ipairs(call('LRANGE', key.queue(queue), 0, -1)) do listed[id] = true end
  for _, id in ipairs(call('ZRANGE', key.line(queue), 0, -1)) do
    if listed[id] then listed[id] = nil else differing[#differing + 1] = id end
  end
  for i = 1, math.min(#differing, MOST_MENDED) do
    local id = differing[i]
    local job = isolated(mend, id)
    local is_waiting = job and job.status == 'queued' and job.origin == queue
    if is_waiting then call('RPUSH', key.queue(queue), id) else dequeue(id, queue) end
  end
  local budget = MOST_MENDED
  for id in pairs(listed) do
    isolated(mend, id)
    budget = budget - 1
    if budget == 0 then return end
  end
end

-- A retired version's queue is shown by RQ for as long as it has jobs, since a failed one may be requeued.
local function forget_if_unused(queue, version)
  local keys = {key.queue(queue), key.started(queue), key.finished(queue), key.failed(queue), key.canceled(queue)}
  if not call('ZSCORE', key.queues_of(version), queue) and call('EXISTS', unpack(keys)) == 0 then
    call('SREM', key.all_queues, key.queue(queue))
    call('DEL', key.tally(queue))
  end
end

-- Go through all jobs in the order of their ids, and add up their charges afresh.
local function recount()
  local after, sums = call('HGET', key.audit, 'after') or '', {}
  if after == '' then call('DEL', key.recount) end
  -- The order of ids holds only while every score is 0.
  call('ZREMRANGEBYSCORE', key.all_jobs, '-inf', '(0')
  call('ZREMRANGEBYSCORE', key.all_jobs, '(0', '+inf')
  local ids = call('ZRANGEBYLEX', key.all_jobs, '(' .. after, '+', 'LIMIT', 0, JOBS_PER_STEP)
  for _, id in ipairs(ids) do
    isolated(mend, id)
    add_charge(sums, stored_charge(id), 1)
  end
  apply(key.recount, sums)
  if #ids == JOBS_PER_STEP then return call('HSET', key.audit, 'after', ids[#ids]) end
  call('HDEL', key.audit, 'after')
  if call('EXISTS', key.recount) == 1 then call('RENAME', key.recount, key.totals) else call('DEL', key.totals) end
end

-- Go through all keys, and some charges, for what the list of jobs has lost.
local function find_unlisted()
  for _, id in ipairs(call('HRANDFIELD', key.charges, JOBS_PER_STEP)) do
    if not call('ZSCORE', key.all_jobs, id) then isolated(mend, id) end
  end
  local cursor = (call('HGET', key.audit, 'cursor') or ''):match('^%d%d?%d?%d?%d?%d?%d?%d?%d?%d?%d?%d?$') or 0
  local scanned = call('SCAN', cursor, 'COUNT', KEYS_PER_STEP)
  for _, name in ipairs(scanned[2]) do
    local id = name:match(':(%x+)$')
    local is_of_a_job = id and (name == key.job(id) or name == key.files(id) or name == key.previews(id))
    if is_of_a_job and not call('ZSCORE', key.all_jobs, id) then isolated(mend, id) end
  end
  call('HSET', key.audit, 'cursor', scanned[1])
end

-- One step a heartbeat, however many processes there are.
if call('PTTL', key.audited) > 0 and call('PTTL', key.audited) <= args.heartbeat_ms then return end
call('SET', key.audited, 1, 'PX', math.ceil(args.heartbeat_ms * 0.9))

for _, name in ipairs(call('SMEMBERS', key.all_queues)) do
  local queue, version = name:match('^' .. key.queue('((.+@%x+):[^:]+)$'))  -- Other programs' queues are left alone.
  if queue then
    if call('LLEN', name) ~= call('ZCARD', key.line(queue)) then isolated(mend_queue, queue) end
    forget_if_unused(queue, version)
  end
end
find_unlisted()
recount()
