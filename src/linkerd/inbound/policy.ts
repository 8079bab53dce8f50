// A port's policy, whom it lets in, and the policies that no controller sends.
import type { RouteMatch } from '../../resources/model/routes';
import { addressBits } from '../../routing/address-bits';
import type { Peer } from '../../routing/request';
import { rangeOf } from '../addresses';
import type { LinkerdConfig } from '../config';
import { ANY_REQUEST } from '../routes/match';
import type { Step } from '../routes/steps';

export interface Authorization {
  /** Whether it stands for audit mode, and so lets in those whom the rest would deny. */
  readonly isAudit: boolean;
  /** Each range is as `rangeBits` gives it. */
  readonly networks: readonly { readonly range: string; readonly except: readonly string[] }[];
  readonly callers:
    | 'any'
    | 'tls'
    /** Each suffix is empty, or begins with a dot. */
    | { readonly identities: ReadonlySet<string>; readonly suffixes: readonly string[] };
}

export interface PolicyRoute {
  /** What the log calls it, such as `HTTPRoute "books"`. */
  readonly name: string;
  readonly labels: Readonly<Record<string, string>>;
  readonly authorizations: readonly Authorization[];
}

export interface Rule {
  readonly match: RouteMatch;
  /** Whether a router that ignores letter case and a trailing slash might take a path for it. */
  readonly resembles: (path: string) => boolean;
  readonly route: PolicyRoute;
  readonly filters: readonly Step[];
  /** How much of the path a redirect's prefix replaces. */
  readonly prefixLength?: number | undefined;
}

/** Each rate is in requests a second, and zero is no limit. */
export interface RateLimit {
  readonly name: string;
  readonly total: number;
  readonly identity: number;
  /** The identities of one override share its bucket. */
  readonly overrides: readonly { readonly rate: number; readonly identities: readonly string[] }[];
}

export interface PortPolicy {
  /** What the log calls it, such as `Server "web"`. */
  readonly name: string;
  readonly protocol: string;
  readonly labels: Readonly<Record<string, string>>;
  /** The local addresses that may be called, as `addressBits` gives them. An empty list allows all. */
  readonly addresses: readonly string[];
  readonly authorizations: readonly Authorization[];
  /** The best match comes first. It is unset if connections are judged, and not requests. */
  readonly rules: readonly Rule[] | undefined;
  readonly rateLimit?: RateLimit | undefined;
  /** How long a caller may be silent before it is taken for TCP. */
  readonly detectTimeoutMs?: number | undefined;
}

export const isUri = (identity: string): boolean => identity.includes(':');

const addresses = new WeakMap<Peer, string>();

function admits({ networks, callers }: Authorization, peer: Peer, bits: string): boolean {
  const identity = peer.principals[0];
  const holds = (range: string): boolean => bits.startsWith(range);
  if (!networks.some(({ range, except }) => holds(range) && !except.some(holds))) return false;
  if (callers === 'any') return true;
  if (callers === 'tls') return peer.secure;
  if (identity === undefined) return false;
  if (callers.identities.has(identity)) return true;
  return !isUri(identity) && callers.suffixes.some(suffix => `.${identity}`.endsWith(suffix));
}

type Access = 'allowed' | 'audited' | 'denied';

export function accessOf(peer: Peer, policy: PortPolicy, route?: PolicyRoute): Access {
  let bits = addresses.get(peer);
  if (bits === undefined) addresses.set(peer, (bits = addressBits(peer.remoteAddress)));
  let access: Access = 'denied';
  for (const list of [route?.authorizations ?? [], policy.authorizations]) {
    for (const authorization of list) {
      if (!admits(authorization, peer, bits)) continue;
      if (!authorization.isAudit) return 'allowed';
      access = 'audited';
    }
  }
  return access;
}

const networksOf = (networks: readonly string[]): Authorization['networks'] =>
  networks.flatMap(network => {
    const range = rangeOf(network);
    return range === undefined ? [] : [{ range, except: [] }];
  });

export const LOOPBACK: Authorization = {
  isAudit: false,
  networks: networksOf(['127.0.0.1/32', '::1/128']),
  callers: 'any',
};

export const EVERY_REQUEST: Rule = {
  match: ANY_REQUEST,
  resembles: () => true,
  route: { name: 'the default route', labels: {}, authorizations: [] },
  filters: [],
};

const policyOf = (name: string, authorizations: Authorization[]): PortPolicy => ({
  name,
  protocol: 'detect',
  labels: {},
  addresses: [],
  authorizations,
  rules: [EVERY_REQUEST],
});

/** Takes the place of a policy that can't be used, since the one before may allow too much. */
export const UNUSABLE = policyOf('the unusable policy', []);

/** Stands until the controller has answered, since any other might allow more than it will. */
export const PENDING = policyOf('the wait for a policy', []);

export function defaultPolicyOf(config: LinkerdConfig['inbound']): PortPolicy {
  const { defaultPolicy: name, clusterNetworks } = config;
  const authorization: Authorization = {
    isAudit: name === 'audit',
    networks: networksOf(name.startsWith('cluster-') ? clusterNetworks : ['0.0.0.0/0', '::/0']),
    callers: name.endsWith('-authenticated') ? { identities: new Set(), suffixes: [''] } : 'any',
  };
  return policyOf(`the default policy "${name}"`, name === 'deny' ? [] : [authorization]);
}
