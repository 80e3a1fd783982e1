call('DEL', key.worker(args.worker))
