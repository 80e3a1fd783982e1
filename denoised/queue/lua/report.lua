-- Store what a worker has made. For each job: 0 if it is no longer the worker's, 2 if previews are wanted, else 1.

local next_file = 1
local function files(names)
  local contents = {}
  for _, name in ipairs(names) do
    next_file = next_file + 1
    contents[name] = ARGV[next_file]
  end
  return contents
end

local function credit(job, outcome)
  if call('EXISTS', key.worker(job.worker_name)) == 1 then call('HINCRBY', key.worker(job.worker_name), outcome, 1) end
end

local function store(report)
  local images, states, previews = files(report.images), files(report.states), files(report.previews)
  local job = load_job(report.id)
  if not job or job.execution ~= report.execution then return 0 end

  for index, state in pairs(states) do call('HSET', key.scratch(job.id), 'state:' .. index, state) end
  for index, preview in pairs(previews) do call('HSET', key.scratch(job.id), 'preview:' .. index, preview) end
  for index, png in pairs(images) do
    call('HSET', key.images(job.id), index, png)
    call('HDEL', key.scratch(job.id), 'state:' .. index, 'preview:' .. index)
    job.ready = job.ready:sub(1, index) .. '1' .. job.ready:sub(index + 2)
  end
  local saved, advance = next(images) or next(states), math.max(math.min(report.done, job.total) - job.done, 0)
  if report.previewed then call('HSET', key.job(job.id), 'previewed', now) end
  if saved or advance > 0 then
    job.done = job.done + advance
    call('HSET', key.job(job.id), 'done', job.done, 'ready', job.ready, 'losses', saved and 0 or job.losses)
    call('HINCRBY', key.tally(job.origin), 'unfinished', 0 - advance)
  end

  if report.error then
    end_job(job, 'failed', report.error)
    credit(job, 'failed_job_count')
  elseif not job.ready:find('0') then
    end_job(job, 'finished')
    credit(job, 'successful_job_count')
  elseif report.hand_back then
    hand_back(job, false)
  else
    if report.previewed then announce(job, 'previewed') elseif saved or advance > 0 then announce(job, 'moved') end
    return (tonumber(job.preview_until) or 0) > now and 2 or 1
  end
  return 0
end

local reply = {}
for i, report in ipairs(args.reports) do reply[i] = store(report) end
for name, amount in pairs(args.counts) do count(name, amount) end
return reply
