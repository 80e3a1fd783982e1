-- Which workers there are, and what a job needs of them.

local function live_workers(version)
  local workers = as_table(call('HGETALL', key.rates(version)))
  local size, rate = 0, 0
  for name, its_rate in pairs(workers) do
    if call('EXISTS', key.worker(name)) == 1 then
      size, rate = size + 1, rate + (number(its_rate) or 0)
    else
      workers[name] = nil
    end
  end
  return size, rate, workers
end

-- What a worker must have to draw the job, besides its version.
local function needs(job)
  local function need(name, wanted)
    local offered_at = number(call('ZSCORE', key.offered(job.version), name)) or 0
    return {name = name, wanted = wanted, offered_at = offered_at, is_offered = now - offered_at < LEASE_MS / 1000}
  end
  local all = {}
  if job.table then all[#all + 1] = need(job.table, 'a worker whose calibration has the table ' .. job.table) end
  if job.input_store then
    all[#all + 1] = need(job.input_store, 'a worker whose DENOISED_RESULTS_URL is the store that holds its upload')
  end
  if job.precision then
    local precision = need(job.precision, 'a worker with DENOISED_PRECISION=' .. job.precision)
    -- With no picture finished and no worker left of its precision, a job starts again in another.
    if precision.is_offered or job.precision_asked or job.ready:find('1') then all[#all + 1] = precision end
  end
  return all
end
