import { clusterLabel } from '../resources/labels';
import type { ResolvedCluster } from '../resources/model/target';
import { NONE } from '../resources/validation';
import type { Clock, Random, Timer } from '../util/clock';
import { trimmed, WeightedChoice } from '../util/collections';
import { XdsError } from '../util/errors';
import { listSome, quote } from '../util/text';
import type { Host } from './host';
import { Lease } from './lease';
import { spill } from './levels';
import { type Attempt, Member, type MemberOwner, stopWaiting } from './member';
import type { ChangeListener, Priority } from './priority';
import type { Connection, ConnectionState } from './transport';

export interface BalancerOwner<C extends Connection> extends MemberOwner<C> {
  /** A request that was told to wait may now get an answer. This must not pick before returning. */
  balancerChanged(balancer: ClusterBalancer<C>): void;
  /** Whether all the connections that this member may have are in use, so that requests wait. */
  isSaturated?(member: string): boolean;
}

/**
 * The engine for one cluster that routes name. It chooses a priority, from an aggregate's members
 * in turn, and picks a host there for each attempt.
 */
export class ClusterBalancer<C extends Connection> implements ChangeListener {
  private resolved: ResolvedCluster | undefined;
  private members: readonly Member<C>[] = NONE;
  /** Requests go here. If all have failed it is the last, which may still drop or find a host. */
  private best: Share<C> | undefined;
  /** This is set while `best` is short of healthy hosts, and shares requests with lower ones. */
  private spread: WeightedChoice<Share<C>> | undefined;
  private failure: XdsError | undefined;
  private failFast: FailFast | undefined;
  /** Whether any priority was in use, or on its way to it, when they were last looked at. */
  private usable = false;
  private stale = false;

  constructor(private readonly owner: BalancerOwner<C>) {}

  get state(): ConnectionState {
    this.refresh();
    return this.failure ? 'failed' : (this.best?.priority?.state ?? 'connecting');
  }

  /** Undefined means that the cluster is still on its way, or that the balancer is done with. */
  update(resolved: ResolvedCluster | undefined): void {
    if (resolved === this.resolved) return;
    this.resolved = resolved;
    const old = new Map(this.members.map(member => [member.name, member]));
    const members = leavesOf(resolved).flatMap(({ cluster, endpoints }) => {
      if (!cluster || !endpoints) return [];
      const member = old.get(cluster.name);
      old.delete(cluster.name);
      member?.update(cluster, endpoints);
      return member ?? new Member(cluster, endpoints, this.owner, this);
    });
    this.members = trimmed(members);
    for (const member of old.values()) member.close();
    this.updateFailFast(resolved);
    this.changed();
  }

  /**
   * Gives a lease to release when the attempt ends, or the reason there is none, or undefined for
   * "wait". An error at the `policy` stage is a refusal, which must not be waited out or retried.
   */
  pick(attempt: Attempt): Lease<C> | XdsError | undefined {
    const result = this.pickNow(attempt);
    const { failFast } = this;
    if (!failFast) return result;
    if (result instanceof Lease) {
      failFast.reset();
      return result;
    }
    const error = failFast.judge(result);
    // It may have been counted as waiting, and now will not wait.
    if (error) stopWaiting(attempt);
    return error;
  }

  private pickNow(attempt: Attempt): Lease<C> | XdsError | undefined {
    if (this.stale) this.refresh();
    stopWaiting(attempt);
    const tried = attempt.skipsPrioritiesOf;
    const share =
      (tried && this.untried(tried)) ?? this.spread?.choose(this.drawFor(attempt)) ?? this.best;
    if (!share) return this.failure;
    const { member, priority } = share;
    const refusal = member.refusal(attempt);
    if (refusal) return refusal;
    if (this.owner.isSaturated?.(member.name)) return member.wait(attempt);
    let host;
    try {
      host = (attempt.affinity && member.forSession(attempt.affinity)) ?? priority?.pick(attempt);
    } catch (error) {
      // This is how a policy says that it has failed.
      if (error instanceof XdsError) return error;
      throw error;
    }
    if (!host || host.state === 'failed') return this.failure ?? member.wait(attempt);
    host.connect();
    return host.state === 'ready' && host.connection
      ? member.lease(host, host.connection, attempt)
      : member.wait(attempt);
  }

  /** As in Envoy, a request's hash chooses its priority too, so that a key stays in one. */
  private drawFor(attempt: Attempt): Random {
    const hash = this.best?.priority?.groups[0]?.policy.hashOf?.(attempt);
    return hash === undefined ? this.owner.env.random : () => (Number(hash % 100n) + 0.5) / 100;
  }

  /** The best usable priority that has none of these hosts. */
  private untried(tried: readonly Host[]): Share<C> | undefined {
    for (const member of tried.length > 0 ? this.members : NONE) {
      for (const priority of member.priorities) {
        if (priority.groups.some(group => tried.some(host => host.observer === group))) continue;
        priority.servesRetries = true;
        if (priority.offer() !== undefined) return { member, priority, weight: 1 };
      }
    }
    return undefined;
  }

  /** Has an idle policy connect, with no request to lead the way. */
  wake(): void {
    if (this.state !== 'idle') return;
    for (const { policy } of this.best?.priority?.groups ?? NONE) policy.wake?.();
  }

  changed(): void {
    if (this.stale) return;
    this.stale = true;
    this.owner.balancerChanged(this);
  }

  /** Starting a priority can change its hosts' states at once, hence the loop. */
  private refresh(): void {
    while (this.stale) {
      this.stale = false;
      const { members } = this;
      const shares = chooseShares(members);
      const [best] = shares;
      const last = members.at(-1);
      this.best = best ?? (last && { member: last, priority: last.priorities.at(-1), weight: 1 });
      this.spread = shares.length > 1 ? new WeightedChoice(shares) : undefined;
      const wasUsable = this.usable;
      this.usable = best !== undefined;
      if (best && (!wasUsable || best.priority?.state === 'ready')) this.failFast?.reset();
      this.failure = best ? undefined : this.describeFailure();
    }
  }

  private updateFailFast(resolved: ResolvedCluster | undefined): void {
    const limitMs = resolved?.cluster?.failFastMs;
    if (!resolved || !limitMs) {
      this.failFast?.reset();
      this.failFast = undefined;
    } else if (this.failFast) {
      this.failFast.limitMs = limitMs;
    } else {
      const localities = resolved.endpoints?.priorities.flat() ?? NONE;
      const isEmpty = localities.every(({ endpoints }) => endpoints.length === 0);
      const { owner } = this;
      const expired = (): void => owner.balancerChanged(this);
      const label = clusterLabel(resolved.cluster ?? resolved);
      this.failFast = new FailFast(label, limitMs, isEmpty, owner.env.clock, expired);
    }
  }

  private describeFailure(): XdsError | undefined {
    const { resolved, members } = this;
    const byName = new Map(members.map(member => [member.name, member]));
    const errors = leavesOf(resolved).flatMap(
      ({ cluster, error }) => error ?? (cluster && byName.get(cluster.name)?.failure()) ?? [],
    );
    return resolved?.members ? describeAggregateFailure(resolved.name, errors) : errors[0];
  }
}

/** `errors` has the failure of each member. */
export function describeAggregateFailure(
  name: string,
  errors: readonly XdsError[],
): XdsError | undefined {
  const [first] = errors;
  const reasons = listSome(errors, ({ message }) => `(${message})`);
  const problem = `No member of aggregate cluster ${quote(name)} is usable: ${reasons}`;
  return first && new XdsError(first.code, problem, { cause: first });
}

function leavesOf(resolved: ResolvedCluster | undefined): readonly ResolvedCluster[] {
  return resolved ? (resolved.members ?? [resolved]) : NONE;
}

/** A priority that is in use, and its share of requests. */
interface Share<C extends Connection> {
  readonly member: Member<C>;
  /** A member that lists no endpoint has no priority. */
  readonly priority: Priority<C> | undefined;
  readonly weight: number;
}

/**
 * The best priorities that are usable or still have time to become so, as many as it takes to carry
 * every request; without `spillsByHealth` that is one. Failing those, any that is connecting.
 */
function chooseShares<C extends Connection>(members: readonly Member<C>[]): Share<C>[] {
  const all = members.flatMap(member => member.priorities.map(priority => ({ member, priority })));
  const { used, isEnough } = spill(all, ({ priority }) => priority.offer());
  const last = used.at(-1)?.priority;
  if (!last) {
    const first = all.find(({ priority }) => priority.state === 'connecting');
    return first ? [{ weight: 1, ...first }] : [];
  }
  if (isEnough && last.state !== 'connecting') {
    const lower = all.slice(all.findIndex(({ priority }) => priority === last) + 1);
    for (const { priority } of lower) if (!priority.servesRetries) priority.stop();
  }
  const usable = used.filter(({ priority }) => priority.state !== 'connecting');
  // What spills does not wait for a lower priority to connect, but nor does all go there meanwhile.
  return usable[0] === used[0] ? usable : used.slice(0, 1);
}

/**
 * Lets requests wait out a short spell with no ready endpoint, as during a rollout. Once it has
 * lasted `limitMs` they fail, and new ones fail at once until it ends.
 */
class FailFast {
  private timer: Timer | undefined;

  /** `expired` is set for a cluster that is empty from the start, and so has been waited for. */
  constructor(
    private readonly label: string,
    public limitMs: number,
    private expired: boolean,
    private readonly clock: Clock,
    private readonly onExpiry: () => void,
  ) {}

  /** Takes and gives what a pick does that has no lease: an error, or undefined for "wait". */
  judge(error: XdsError | undefined): XdsError | undefined {
    if (error && error.stage !== 'endpoint') return error;
    if (this.expired) {
      const problem = `${this.label} has had no ready endpoint for ${this.limitMs} ms`;
      return error ?? new XdsError('ENDPOINTS_UNREACHABLE', problem);
    }
    this.timer ??= this.clock.after(this.limitMs, () => {
      this.expired = true;
      this.onExpiry();
    });
    return undefined;
  }

  reset(): void {
    this.timer?.cancel();
    this.timer = undefined;
    this.expired = false;
  }
}

/** 2^64 over the golden ratio, so that steps of it spread evenly round a ring. */
const HASH_STEP = 0x9e3779b97f4a7c15n;

/** Picks again while the host has been tried, like Envoy's `previous_hosts`. The last pick stands. */
export function pickAnother<C extends Connection>(
  balancer: ClusterBalancer<C>,
  attempt: Attempt,
  avoid: readonly Host[],
  repicks: number,
): Lease<C> | XdsError | undefined {
  let result = balancer.pick(attempt);
  const { hash } = attempt;
  for (let left = repicks; left > 0; left--) {
    if (!(result instanceof Lease) || !avoid.includes(result.host)) break;
    result.release();
    result.host.requests--;
    if (attempt.hash !== undefined) attempt.hash = BigInt.asUintN(64, attempt.hash + HASH_STEP);
    result = balancer.pick(attempt);
  }
  attempt.hash = hash;
  return result;
}
