'use strict';

/**
 * Judges who answers the calls of one route. While the route moves, its old and new backends may
 * both answer. Once a new one has, no call that starts later may reach an old one.
 *
 * Each period points to the next, and a call holds the one that it started in.
 */
class Lane {
  #period = { allowed: [], calls: 0, next: undefined };
  /** Past periods with calls in flight. */
  #draining = new Set();
  #wanted = [];
  #unseen = new Set();

  /** Announces a move, before the control plane is told of it. */
  expect(backends) {
    const { allowed } = this.#period;
    this.#wanted = backends;
    this.#unseen = new Set(backends.filter(name => !allowed.includes(name)));
    this.#begin([...allowed, ...this.#unseen]);
  }

  /** Every new backend has answered, and no call can still be on its way to an old one. */
  get hasMoved() {
    return this.#unseen.size === 0 && this.#draining.size === 0;
  }

  start() {
    this.#period.calls++;
    return this.#period;
  }

  /** Takes what `start` gave, and tells whether `backend` was entitled to the call. */
  end(started, backend) {
    if (--started.calls === 0) this.#draining.delete(started);
    if (this.#unseen.delete(backend)) this.#begin(this.#wanted);
    for (let period = started; period; period = period.next) {
      if (period.allowed.includes(backend)) return true;
    }
    return false;
  }

  #begin(allowed) {
    if (this.#period.calls > 0) this.#draining.add(this.#period);
    this.#period = this.#period.next = { allowed, calls: 0, next: undefined };
  }
}

module.exports = { Lane };
