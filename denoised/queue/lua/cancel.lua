local job = load_owned()
if not job then return nil end
end_job(job, 'canceled')
local reply = view(load_job(job.id))
if args.remove then remove(job.id) end
return reply
