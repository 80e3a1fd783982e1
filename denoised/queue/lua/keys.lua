-- Every key. Those under rq: are laid out as RQ 3.1 lays them out, so RQ's own tools read them.
-- A version is "model@fingerprint"; a queue is "version/owner".

local function named(prefix) return function(name) return prefix .. name end end

local key = {
  job = named('rq:job:'),               -- hash: RQ's fields, and ours
  queue = named('rq:queue:'),           -- list of waiting jobs
  started = named('rq:wip:'),           -- zset of "job:execution"
  finished = named('rq:finished:'),     -- zsets of ended jobs, by expiry
  failed = named('rq:failed:'),
  canceled = named('rq:canceled:'),
  lease = named('rq:execution:'),       -- hash that lives while a worker renews it
  worker = named('rq:worker:'),         -- hash, likewise
  workers_of = named('rq:workers:'),    -- set of worker keys, by queue
  all_workers = 'rq:workers',
  all_queues = 'rq:queues',

  images = named('denoised:images:'),   -- hash: index -> PNG
  scratch = named('denoised:scratch:'), -- hash: an edit's inputs, saved states and previews, until the end
  line = named('denoised:line:'),       -- zset of waiting jobs, by the work accepted before each
  by_size = named('denoised:by-size:'), -- zset of waiting jobs, by the work left in each
  tally = named('denoised:tally:'),     -- hash: a queue's work accepted, waiting and unfinished
  queues_of = named('denoised:queues:'),-- zset of a version's queues, by when each was last served
  rates = named('denoised:crew:'),      -- hash: worker -> its evaluations a second on this version
  offered = named('denoised:offered:'), -- zset of a version's precisions and tables, by when a worker last had each
  owned = named('denoised:owned:'),     -- zset of an owner's jobs, by creation
  replay = named('denoised:replay:'),   -- "owner:idempotency key" -> job
  cards = 'denoised:cards',             -- hash: version -> card
  first_seen = 'denoised:first-seen',   -- zsets of versions, by time
  last_seen = 'denoised:last-seen',
  usage = 'denoised:usage',             -- hash: bytes; work and unevictable bytes, in all and as name:<owner>
  expiring = 'denoised:expiring',       -- zset of ended jobs, by expiry
  fetched = 'denoised:fetched',         -- zset of ended jobs whose every image was downloaded
  counters = 'denoised:counters',
  pulse = 'denoised:pulse',             -- lives while Redis is being reached
  reachable_since = 'denoised:reachable-since',
}
