-- Every key. Those under rq: are laid out as RQ 3.1 lays them out, so that RQ's own tools work on them.
-- A version is "model@fingerprint"; a queue is "version:owner"; an owner is an account.

local function named(prefix) return function(name) return prefix .. name end end

local key = {
  job = named('rq:job:'),               -- hash: RQ's fields, and ours
  queue = named('rq:queue:'),           -- list of waiting jobs
  started = named('rq:wip:'),           -- zset of "job:execution"
  finished = named('rq:finished:'),     -- zsets of ended jobs, by expiry
  failed = named('rq:failed:'),
  canceled = named('rq:canceled:'),
  results = named('rq:results:'),       -- stream: why a job failed
  lease = named('rq:execution:'),       -- hash that lives while a worker renews it
  worker = named('rq:worker:'),         -- hash, likewise
  workers_of = named('rq:workers:'),    -- set of worker keys, by queue
  all_workers = 'rq:workers',
  all_queues = 'rq:queues',
  suspended = 'rq:suspended',

  files = named('denoised:files:'),     -- hash: an image's index, "state:<index>" or an input's name -> its place
  previews = named('denoised:previews:'), -- hash: index -> small PNG, until the job ends
  object = named(OBJECT_PREFIX),        -- the contents of an object in the Redis store
  trash = named('denoised:trash:'),     -- set of a store's objects that are to be deleted

  line = named('denoised:line:'),       -- zset of waiting jobs, by the work accepted before each
  by_size = named('denoised:by-size:'), -- zset of waiting jobs, by the work left in each
  tally = named('denoised:tally:'),     -- hash: the work that a queue has ever accepted
  owned = named('denoised:owned:'),     -- zset of an owner's jobs, by creation
  replay = named('denoised:replay:'),   -- "owner:idempotency key" -> job
  all_jobs = 'denoised:jobs',           -- zset of all that has a charge, in the order of their ids
  expiring = 'denoised:expiring',       -- zset of ended jobs, by expiry

  queues_of = named('denoised:served:'),-- zset of a version's queues, by when each was last served
  rates = named('denoised:crew:'),      -- hash: worker -> its evaluations a second on this version
  offered = named('denoised:offered:'), -- zset of a version's precisions, tables and stores, by when a worker had each
  tokenizers = named('denoised:tokenizers:'), -- a text version's, for counting a prompt's tokens
  cards = 'denoised:cards',             -- hash: version -> card
  first_seen = 'denoised:first-seen',   -- zsets of versions, by time
  last_seen = 'denoised:last-seen',

  charges = 'denoised:charges',         -- hash: job -> what it counts for in the totals
  totals = 'denoised:totals',           -- hash: the sums that quotas are checked against
  recount = 'denoised:recount',         -- hash: the same sums, over the jobs that the audit has passed
  audit = 'denoised:audit',             -- hash: how far the audit has got
  audited = 'denoised:audited',         -- lives for a heartbeat after each step of the audit
  deployment = 'denoised:deployment',   -- the id that this Redis's objects have in their names
  counters = 'denoised:counters',
  pulse = 'denoised:pulse',             -- lives while Redis is being reached
  reachable_since = 'denoised:reachable-since',
  lateness = named('denoised:late:'),   -- hash: seconds that a webhook receiver was late by, for each path and in all
  folders = 'denoised:folders',         -- set of the paths that result stores have had
}
