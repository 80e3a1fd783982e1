-- Whether this path of a webhook receiver was slow of late, or so many others that all of it counts as slow.

local paths = key.slow_paths(args.receiver)
return call('SISMEMBER', paths, args.path) == 1 or call('SCARD', paths) >= args.most_paths
