-- A job as its caller sees it, with its place in line and the time left. No step grows with the queue.

-- A queue's work in evaluations: all that it has ever accepted, that of its waiting jobs, and all not yet done.
local function tally(queue)
  local accepted = number(call('HGET', key.tally(queue), 'accepted')) or 0
  return {accepted = accepted, waiting = total('waiting:' .. queue), unfinished = total('unfinished:' .. queue)}
end

-- The work of the `rank` jobs that wait ahead of this one in its queue.
-- A job's ticket is the work accepted before it, plus one for each job. The difference between two tickets is exact
-- until jobs between them are cancelled. So the average job is the estimate, and the tickets are its bounds.
local function work_ahead(job, rank, work)
  local waiting_jobs = call('ZCARD', key.line(job.origin))
  local first_ticket = number(call('ZRANGE', key.line(job.origin), 0, 0, 'WITHSCORES')[2]) or 0
  local at_most = job.ticket - first_ticket - rank
  local most_from_here_on = work.accepted - job.ticket - (waiting_jobs - rank)
  local at_least = work.waiting - most_from_here_on
  local by_average = work.waiting * rank / waiting_jobs
  return math.min(math.max(by_average, at_least), at_most)
end

-- The work that the job's own queue gets done by the time the job ends.
local function work_in_own_queue(job, rank, workers)
  local work = tally(job.origin)
  -- Running jobs share the slots equally, so each does about as much as this one.
  local until_done = work_left(job) * call('ZCARD', key.started(job.origin))
  if rank then
    local of_running_jobs = work.unfinished - work.waiting
    until_done = work_ahead(job, rank, work) + math.max(until_done, of_running_jobs + work_left(job))
  end
  -- One worker draws it, at that worker's share of the total rate.
  local at_least = work_left(job) * workers
  return math.max(math.min(until_done, work.unfinished), at_least)
end

-- The job's position (nil once it runs) and its seconds left (nil until the workers have a rate).
local function forecast(job)
  local workers, rate = live_workers(job.version)
  local rank = call('ZRANK', key.line(job.origin), job.id)
  local own_work = work_in_own_queue(job, rank, workers)
  local position, all_work = rank and rank + 1, own_work
  for _, queue in ipairs(call('ZRANGE', key.queues_of(job.version), 0, -1)) do
    if queue ~= job.origin then  -- Each other key gets as much done meanwhile, if it has that much.
      all_work = all_work + math.min(tally(queue).unfinished, own_work)
      position = position and position + math.min(call('LLEN', key.queue(queue)), rank)
    end
  end
  return position or nil, rate > 0 and number(all_work / rate) or nil
end

local function waiting_for(job)
  if job.status ~= 'queued' then return job.waiting_for end
  if call('EXISTS', key.suspended) == 1 then return '`rq resume`, as the workers are suspended' end
  for _, need in ipairs(needs(job)) do
    if not need.is_offered then return need.wanted end
  end
end

local function exactly(time) return time and string.format('%.17g', time) end  -- cjson keeps only 14 digits.

local function view(job)
  local position, eta
  if not job.expires then position, eta = forecast(job) end
  local wanted = waiting_for(job)
  if wanted then eta = nil end
  return cjson.encode({
    id = job.id, status = job.status, request = job.description, token = job.token, ready = job.ready,
    done = job.done, total = job.total, attempts = job.attempts, error = job.error, metadata = job.metadata,
    position = position, eta = eta, waiting_for = wanted,
    created = exactly(job.created), started = exactly(job.started), ended = exactly(job.ended),
    expires = exactly(job.expires),
    webhook = job.webhook and {status = job.webhook_status, attempts = job.webhook_attempts, error = job.webhook_error},
  })
end
