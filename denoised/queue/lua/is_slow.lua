return is_slow(args.receiver, args.path)
