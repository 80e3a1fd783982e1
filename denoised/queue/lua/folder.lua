-- Whether a process has used a folder of this path, and there are jobs that may have files in it.

if args.is_opened then call('SADD', key.folders, args.path) end
return call('SISMEMBER', key.folders, args.path) == 1 and call('EXISTS', key.all_jobs) == 1
