-- The deployment's id. `id` becomes it if there is none.

local known = call('GET', key.deployment)
if known and known:find('^%x+$') then return known end
call('SET', key.deployment, args.id)
return args.id
