-- A job's files. Each has a place, "store object start length", and several may share an object.

local RECORD_BYTES, PLACE_BYTES = 2900, 200  -- What Redis takes for a job, and for each place.

local function parse_place(place)
  local store, object, length = place:match('^(%S+) (%S+) %d+ (%d+)$')
  return store, object, number(length) or 0
end

local function discard_objects(store, objects)
  if store ~= REDIS_STORE then return call('SADD', key.trash(store), unpack(objects)) end
  local keys = {}
  for i, object in ipairs(objects) do keys[i] = key.object(object) end
  call('DEL', unpack(keys))
end

local function all_places(id) return table.concat(call('HVALS', key.files(id)), ' ') end

-- Those of these places' objects in which the job has no file any more.
local function discard_unnamed(id, places)
  local named, by_store = #places > 0 and all_places(id), {}
  for _, place in ipairs(places) do
    local store, object = parse_place(place)
    if object and not named:find(object, 1, true) then
      by_store[store] = by_store[store] or {}
      table.insert(by_store[store], object)
    end
  end
  for store, objects in pairs(by_store) do discard_objects(store, objects) end
end

-- `changes` has a new place for each name, or false to drop the file.
local function change_files(id, changes)
  local replaced = {}
  for name, place in pairs(changes) do
    replaced[#replaced + 1] = call('HGET', key.files(id), name) or nil
    if place then call('HSET', key.files(id), name, place) else call('HDEL', key.files(id), name) end
  end
  discard_unnamed(id, replaced)
end

local function drop_files(id, is_dropped)
  local changes = {}
  for _, name in ipairs(call('HKEYS', key.files(id))) do
    if is_dropped(name) then changes[name] = false end
  end
  change_files(id, changes)
end

-- The bytes that a job with these files takes in all, and those that it takes in Redis although its store is elsewhere.
local function measure(job, places)
  local record = RECORD_BYTES + #job.ready * PLACE_BYTES + #job.description + #(job.metadata or '') + #(job.webhook or '')
  local bytes, memory = record, record
  for _, place in pairs(places) do
    local store, _, length = parse_place(place)
    bytes, memory = bytes + length, memory + (store == REDIS_STORE and length or 0)
  end
  return bytes, job.store == REDIS_STORE and 0 or memory
end
