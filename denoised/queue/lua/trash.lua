-- Forget the objects that have been deleted from a store, and return some more to delete.

for _, object in ipairs(args.deleted) do call('SREM', key.trash(args.store), object) end
return call('SRANDMEMBER', key.trash(args.store), args.limit)
