-- A page of the owner's jobs, newest first.

local page = {}
local before = args.before and '(' .. args.before or '+inf'
for _, id in ipairs(call('ZREVRANGEBYSCORE', key.owned(args.owner), before, '-inf', 'LIMIT', 0, args.limit)) do
  page[#page + 1] = view(load_job(id))
end
return page
