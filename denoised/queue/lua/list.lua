-- A page of the owner's jobs, newest first: {the jobs, the time before which the next page starts, or false}.

local MOST_GONE = 1000  -- Entries without a job that one call clears away; it bounds the call's time.

local page, before = {}, args.before
for _ = 1, args.limit + MOST_GONE do
  local range = call('ZREVRANGEBYSCORE', key.owned(args.owner), before and '(' .. before or '+inf', '-inf', 'WITHSCORES', 'LIMIT', 0, 1)
  local id = range[1]
  if not id then return {page, false} end
  local job = load_job(id)
  if not job or job.owner ~= args.owner then
    call('ZREM', key.owned(args.owner), id)
  elseif not has_expired(job) then
    if #page == args.limit then break end
    page[#page + 1] = view(job)
  end
  before = range[2]
end
return {page, before}
