-- The job that an idempotency key made, if it was made by the same request.

local job = load_replay(args.replay)
return job and job.digest == args.digest and view(job)
