call('SET', key.tokenizers(args.version), ARGV[2])
