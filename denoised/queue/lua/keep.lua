-- Keep a job for longer than was planned.

local job = load_owned()
if not job then return nil end
set(job, {result_ttl = math.max(args.seconds, job.result_ttl)})
if job.expires then
  set(job, {expires = math.max((job.ended or now) + job.result_ttl, job.expires)})
  register(job)
end
return true
