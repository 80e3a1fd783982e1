-- Commit what a worker has made. For each job: 0 if it is no longer the worker's, 2 if previews are wanted, else 1.
-- A report that arrives twice changes nothing the second time.

local function credit(outcome)
  if call('EXISTS', key.worker(args.worker)) == 1 then call('HINCRBY', key.worker(args.worker), outcome, 1) end
end

local function commit_files(job, report)
  local changes, new_images = {}, 0
  for index, argument in pairs(report.previews) do call('HSET', key.previews(job.id), index, ARGV[argument + 2]) end
  for name, place in pairs(report.places) do changes[name] = place end
  for name in pairs(report.places) do
    local index = tonumber(name)
    if index and index < #job.ready then
      changes['state:' .. name] = false
      call('HDEL', key.previews(job.id), name)
      if job.ready:sub(index + 1, index + 1) == '0' then new_images = new_images + 1 end
      job.ready = job.ready:sub(1, index) .. '1' .. job.ready:sub(index + 2)
    end
  end
  for _, index in ipairs(report.withheld) do
    changes['state:' .. index] = false
    call('HDEL', key.previews(job.id), index)
    job.ready = job.ready:sub(1, index) .. '2' .. job.ready:sub(index + 2)
  end
  change_files(job.id, changes)
  if new_images > 0 then count('account:' .. job.owner .. ':images', new_images) end
end

local function commit(report)
  local job = load_job(report.id)
  if not job or job.execution ~= report.execution then
    local places = {}
    for _, place in pairs(report.places) do places[#places + 1] = place end
    discard_unnamed(report.id, places)
    return 0
  end

  commit_files(job, report)
  local saved, previewed = next(report.places) or next(report.withheld), next(report.previews)
  local advance = math.max(math.min(report.done, job.total) - job.done, 0)
  if previewed then set(job, {previewed = now}) end
  if saved or advance > 0 then
    set(job, {done = job.done + advance, ready = job.ready, losses = saved and 0 or job.losses})
    count('account:' .. job.owner .. ':evaluations', advance)
  end
  if report.waiting_for ~= job.waiting_for then
    if report.waiting_for then set(job, {waiting_for = report.waiting_for}) else unset(job, 'waiting_for') end
  end

  if report.error then
    end_job(job, 'failed', report.error)
    credit('failed_job_count')
  elseif not job.ready:find('0') then
    end_job(job, 'finished')
    credit('successful_job_count')
  elseif report.hand_back then
    hand_back(job, false)
  else
    if advance > 0 then recharge(job) end
    if previewed then announce(job.id, 'previewed') elseif saved or advance > 0 then announce(job.id, 'moved') end
    return (job.preview_until or 0) > now and 2 or 1
  end
  return 0
end

local reply = {}
for i, report in ipairs(args.reports) do reply[i] = isolated(commit, report) or 0 end
for name, amount in pairs(args.counts) do count(name, amount) end
return reply
