import type { ResolvedCluster } from '../resources/model/target';
import { NONE } from '../resources/validation';
import { trimmed } from '../util/arrays';
import type { Random } from '../util/clock';
import { XdsError } from '../util/errors';
import { listSome, quote } from '../util/text';
import { WeightedChoice } from '../util/weighted-choice';
import { FailFast } from './fail-fast';
import type { ChangeListener } from './group';
import type { Host } from './host';
import type { Lease } from './lease';
import { type Attempt, Member, type MemberOwner, stopWaiting } from './member';
import type { Tier } from './tier';
import type { Connection, ConnectionState } from './transport';

export interface BalancerOwner<C extends Connection> extends MemberOwner<C> {
  /** A request that was told to wait may now get an answer. Must not pick before returning. */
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
  /**
   * Where requests go. If all have failed these are the last, which may still drop or find a host.
   */
  private member: Member<C> | undefined;
  private tier: Tier<C> | undefined;
  /** Set while `tier` is short of healthy hosts, and shares requests with lower priorities. */
  private spill: WeightedChoice<Share<C>> | undefined;
  private failure: XdsError | undefined;
  private failFast: FailFast | undefined;
  /** Whether any priority was in use, or on its way to it, when they were last looked at. */
  private usable = false;
  private stale = false;

  constructor(private readonly owner: BalancerOwner<C>) {}

  get state(): ConnectionState {
    this.refresh();
    return this.failure ? 'failed' : (this.tier?.state ?? 'connecting');
  }

  /** Unset means that the cluster is still on its way, or that the balancer is done with. */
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
    if (!result || result instanceof XdsError) return failFast.judge(result);
    failFast.reset();
    return result;
  }

  private pickNow(attempt: Attempt): Lease<C> | XdsError | undefined {
    if (this.stale) this.refresh();
    stopWaiting(attempt);
    const tried = attempt.skipsPrioritiesOf;
    const share = (tried && this.untried(tried)) ?? this.spill?.choose(this.drawFor(attempt));
    const member = share?.member ?? this.member;
    const tier = share?.tier ?? this.tier;
    if (!member) return this.failure;
    const refusal = member.refusal(attempt);
    if (refusal) return refusal;
    if (this.owner.isSaturated?.(member.name)) return member.wait(attempt);
    let host;
    try {
      host = (attempt.affinity && member.forSession(attempt.affinity)) ?? tier?.pick(attempt);
    } catch (error) {
      // How a policy of the user's says that it has failed.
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
    const hash = this.tier?.groups[0]?.policy.hashOf?.(attempt);
    return hash === undefined ? this.owner.env.random : () => (Number(hash % 100n) + 0.5) / 100;
  }

  /** The best usable priority that has none of these hosts. */
  private untried(tried: readonly Host[]): Share<C> | undefined {
    for (const member of tried.length > 0 ? this.members : NONE) {
      for (const tier of member.tiers) {
        if (tier.groups.some(group => tried.some(host => host.observer === group))) continue;
        tier.servesRetries = true;
        tier.refresh();
        if (tier.holdsCalls) return { member, tier, weight: 1 };
      }
    }
    return undefined;
  }

  /** Has an idle policy connect, with no request to lead the way. */
  wake(): void {
    if (this.state === 'idle') for (const { policy } of this.tier?.groups ?? NONE) policy.wake?.();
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
      this.member = best?.member ?? members.at(-1);
      this.tier = best?.tier ?? this.member?.tiers.at(-1);
      this.spill = shares.length > 1 ? new WeightedChoice(shares) : undefined;
      const wasUsable = this.usable;
      this.usable = best !== undefined;
      if (best && (!wasUsable || best.tier.state === 'ready')) this.failFast?.reset();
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
      this.failFast = new FailFast(resolved.name, limitMs, isEmpty, owner.env.clock, expired);
    }
  }

  private describeFailure(): XdsError | undefined {
    const { resolved, members } = this;
    const byName = new Map(members.map(member => [member.name, member]));
    const errors = leavesOf(resolved).flatMap(
      ({ cluster, error }) => error ?? (cluster && byName.get(cluster.name)?.failure()) ?? [],
    );
    const [first] = errors;
    if (!first || !resolved?.members) return first;
    const reasons = listSome(errors, ({ message }) => `(${message})`);
    const problem = `No member of aggregate cluster ${quote(resolved.name)} is usable: ${reasons}`;
    return new XdsError(first.code, problem, { cause: first });
  }
}

function leavesOf(resolved: ResolvedCluster | undefined): readonly ResolvedCluster[] {
  return resolved ? (resolved.members ?? [resolved]) : NONE;
}

/** A priority that is in use, and its share of requests. */
interface Share<C extends Connection> {
  readonly member: Member<C>;
  readonly tier: Tier<C>;
  readonly weight: number;
}

/**
 * The best priorities that are usable or still have time to become so, as many as it takes to carry
 * every request; under the profile `grpc` that is one. Failing those, any that is connecting.
 */
function chooseShares<C extends Connection>(members: readonly Member<C>[]): Share<C>[] {
  const all = members.flatMap(member => member.tiers.map(tier => ({ member, tier, weight: 1 })));
  const chosen: Share<C>[] = [];
  let left = 1;
  for (const [index, share] of all.entries()) {
    const { tier } = share;
    tier.refresh();
    if (!tier.holdsCalls) continue;
    share.weight = Math.min(tier.capacity, left);
    chosen.push(share);
    // Shares that should add up to 1 may miss it by a rounding.
    if ((left -= share.weight) > 1e-9) continue;
    if (tier.state === 'connecting') break;
    for (const lower of all.slice(index + 1)) if (!lower.tier.servesRetries) lower.tier.stop();
    break;
  }
  if (chosen.length === 0) return all.filter(({ tier }) => tier.state === 'connecting').slice(0, 1);
  const usable = chosen.filter(({ tier }) => tier.state !== 'connecting');
  // What spills does not wait for a lower priority to connect, but nor does all go there meanwhile.
  return usable[0] === chosen[0] ? usable : chosen.slice(0, 1);
}
