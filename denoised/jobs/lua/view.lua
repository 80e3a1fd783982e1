-- A job as its caller sees it, with its place in line and the time left. No step grows with the queue.

local function tally(queue)
  local numbers = call('HMGET', key.tally(queue), 'accepted', 'waiting', 'unfinished')
  return tonumber(numbers[1]) or 0, tonumber(numbers[2]) or 0, tonumber(numbers[3]) or 0
end

local function forecast(job)
  local workers, rate = live_crew(job.version)
  local accepted, waiting, unfinished = tally(job.origin)
  -- Running jobs share the slots, so this one's work takes as long as that of all of them.
  local work = work_left(job) * call('ZCARD', key.started(job.origin))
  local rank = call('ZRANK', key.line(job.origin), job.id)
  if rank then
    local front = call('ZRANGE', key.line(job.origin), 0, 0, 'WITHSCORES')[2]
    local length = call('ZCARD', key.line(job.origin))
    -- Tickets give the work ahead exactly, but still count jobs that have left the line. Then they only bound it.
    local at_most, at_least = job.ticket - front - rank, waiting - (accepted - job.ticket - (length - rank))
    local ahead = math.min(math.max(waiting * rank / length, at_least), at_most)
    work = ahead + math.max(work, unfinished - waiting + work_left(job))
  end
  work = math.max(math.min(work, unfinished), work_left(job) * workers)

  local position, all_work = rank and rank + 1, work
  for _, queue in ipairs(call('ZRANGE', key.queues_of(job.version), 0, -1)) do
    if queue ~= job.origin then  -- Other keys take their turns meanwhile.
      all_work = all_work + math.min(select(3, tally(queue)), work)
      position = position and position + math.min(call('LLEN', key.queue(queue)), rank)
    end
  end
  return position or nil, rate > 0 and all_work / rate or nil
end

local function view(job)
  local position, eta
  if not job.expires then position, eta = forecast(job) end
  return cjson.encode({
    id = job.id, status = job.status, order = job.description, token = job.token, ready = job.ready,
    done = job.done, total = job.total, attempts = job.attempts, error = job.error, position = position, eta = eta,
    created = job.created, started = job.started, ended = job.ended, expires = job.expires,
  })
end
