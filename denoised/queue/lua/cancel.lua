local job = load_owned()
if not job then return nil end
end_job(job, 'canceled')
if args.remove then remove(job.id, job) end
return view(job)
