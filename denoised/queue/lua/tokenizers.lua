return call('GET', key.tokenizers(args.version))
