// What a client should hold, given what it was sent and when. It follows Envoy's xDS protocol page,
// gRFCs A46, A57 and A88, and docs/architecture.md, and shares no code with the client.
const { INVALID, isListed, kindOf } = require('./resources');

const ABSENT_AFTER_MS = 15_000;
const REMEMBERED_MS = 60_000;
const HEAD_START_MS = 250;

/**
 * An entry has a `label` while it has a value. Otherwise its `state` says why not: `pending`,
 * `invalid`, `missing` (it never came), `removed` or `expired`.
 */
class CacheModel {
  now = 0;
  entries = new Map();
  named = new Set();
  wildcards = new Set();
  /** Set when the server says that a name which is still awaited does not exist. */
  heardAbsent = false;
  /** When each name's TTL last ran out, although it may have come again since. */
  expiredAt = new Map();
  #remembered = new Map();
  /** By kind: the last version accepted whole, and the last that listed every resource. */
  #accepted = {};
  #listed = {};
  #link = 'down';

  constructor(isDelta) {
    this.isDelta = isDelta;
  }

  /** Subscribes to a resource, and returns its entry. */
  want(name) {
    this.named.add(name);
    if (!this.entries.has(name)) {
      const entry = { name, state: 'pending' };
      this.entries.set(name, entry);
      if (this.#link === 'up') entry.absentAt = this.now + ABSENT_AFTER_MS;
      if (this.#link === 'failing') this.#recall(entry);
      else if (this.#remembered.has(name)) entry.recallAt = this.now + HEAD_START_MS;
    }
    return this.entries.get(name);
  }

  /** Unsubscribes from all but these names and the wildcards of these kinds. */
  keepOnly(names, wildcards) {
    for (const [name, entry] of this.entries) {
      if (names.has(name)) continue;
      if (wildcards.has(kindOf(name)) && (entry.label || !this.named.has(name))) continue;
      this.entries.delete(name);
      if (!entry.label || !this.named.has(name)) continue;
      const { label, version, expiresAt } = entry;
      const until = Math.min(this.now + REMEMBERED_MS, expiresAt ?? Infinity);
      this.#remembered.set(name, { label, version, expiresAt, until });
    }
    this.named = names;
    this.wildcards = wildcards;
  }

  /** The stream is `up`, is `down` after a normal end, or is `failing`. */
  linkIs(link) {
    this.#link = link;
    for (const entry of this.entries.values()) {
      const waits = link === 'up' && entry.state === 'pending';
      entry.absentAt = waits ? this.now + ABSENT_AFTER_MS : undefined;
      if (link === 'failing') this.#recall(entry);
    }
  }

  /** Returns the names that the client must refuse. A resource with no label is a heartbeat. */
  receive({ kind, version, resources, removed }) {
    const refused = [];
    for (const resource of resources) {
      if (!resource.label) this.#renew(kind, resource);
      else if (!this.#take(kind, resource)) refused.push(resource.name);
    }
    for (const name of removed) {
      this.#remembered.delete(name);
      if (this.entries.get(name)?.state === 'pending') this.heardAbsent = true;
      this.#remove(this.entries.get(name));
    }
    const onlyHeartbeats = resources.length > 0 && resources.every(({ label }) => !label);
    const isEmptyRepeat =
      resources.length === 0 && [this.#accepted[kind], this.#listed[kind]].includes(version);
    // Only State of the World deletes by omission, and only Listeners and Clusters that it has sent.
    if (!this.isDelta && isListed(kind) && !onlyHeartbeats && !isEmptyRepeat) {
      this.#listed[kind] = version;
      for (const entry of this.entries.values()) {
        if (kindOf(entry.name) !== kind || entry.state === 'pending') continue;
        if (!resources.some(({ name }) => name === entry.name)) this.#remove(entry);
      }
    }
    if (refused.length === 0 && !onlyHeartbeats) this.#accepted[kind] = version;
    return refused;
  }

  get deadlines() {
    return [...this.entries.values()].flatMap(each => [
      each.expiresAt,
      each.absentAt,
      each.recallAt,
    ]);
  }

  /** `now` is not past the first of the deadlines. */
  timeIs(now) {
    this.now = now;
    for (const entry of this.entries.values()) {
      if (entry.recallAt <= now) this.#recall(entry);
      if (entry.expiresAt <= now) this.#lose(entry, 'expired');
    }
  }

  /** This loses every tie, because a client asks whether the server is there before it gives up. */
  giveUpOnAbsent() {
    for (const entry of this.entries.values()) if (entry.absentAt <= this.now) this.#remove(entry);
  }

  #take(kind, { name, label, version, ttlMs }) {
    if (!this.entries.has(name) && !this.wildcards.has(kind)) {
      const memory = this.#remembered.get(name);
      if (memory?.label === label) memory.version = version;
      else this.#remembered.delete(name);
      return true;
    }
    const entry = this.entries.get(name) ?? { name };
    this.entries.set(name, entry);
    this.#settle(entry);
    if (label === INVALID) {
      // The last good value goes on serving, and its TTL goes on running.
      if (!entry.label) entry.state = 'invalid';
      return false;
    }
    Object.assign(entry, { state: 'held', label, version, expiresAt: ttlMs && this.now + ttlMs });
    return true;
  }

  #renew(kind, { name, version, ttlMs }) {
    const entry = this.entries.get(name);
    // State of the World has one version for a whole type, and Delta one for each resource.
    const isHeld =
      version === entry?.version || (!this.isDelta && version === this.#accepted[kind]);
    if (!entry?.label || !isHeld) return;
    entry.expiresAt = this.now + ttlMs;
    entry.absentAt = undefined;
  }

  #recall(entry) {
    const { name } = entry;
    const memory = this.#remembered.get(name);
    entry.recallAt = undefined;
    if (entry.state !== 'pending' || !(memory?.until > this.now)) return;
    if ((this.#listed[kindOf(name)] ?? memory.version) !== memory.version) return;
    this.#remembered.delete(name);
    const { label, version, expiresAt } = memory;
    Object.assign(entry, { state: 'held', label, version, expiresAt });
    // A Delta server must answer a subscription. The other kind may believe that it already has.
    if (!this.isDelta) entry.absentAt = undefined;
  }

  #remove(entry) {
    if (entry?.label) this.#lose(entry, 'removed');
    else if (entry?.state === 'pending' || entry?.state === 'invalid') this.#lose(entry, 'missing');
  }

  #lose(entry, state) {
    if (state === 'expired') this.expiredAt.set(entry.name, this.now);
    this.#settle(entry);
    Object.assign(entry, { state, label: undefined, expiresAt: undefined });
    if (!this.named.has(entry.name)) this.entries.delete(entry.name);
  }

  #settle(entry) {
    entry.absentAt = entry.recallAt = undefined;
    this.#remembered.delete(entry.name);
  }
}

module.exports = { CacheModel };
