// A port's policy, and who it lets in.
import type { RouteMatch } from '../../resources/model/routes';
import type { Peer } from '../../routing/request';
import type { Step } from '../routes/steps';

/** The other end of one connection. */
export interface Caller {
  readonly peer: Peer;
  readonly identity: string | undefined;
  /** Its address, as `addressBits` gives it. */
  readonly bits: string;
}

export interface Authorization {
  /** Whether it stands for audit mode, and so lets in those whom the rest would deny. */
  readonly isAudit: boolean;
  /** Ranges as `rangeBits` gives them. */
  readonly networks: readonly { readonly range: string; readonly except: readonly string[] }[];
  readonly callers:
    | 'any'
    | 'tls'
    /** Each suffix is empty, or begins with a dot. */
    | { readonly identities: ReadonlySet<string>; readonly suffixes: readonly string[] };
}

/** What a caller is sent in place of the handler's response. */
export interface Answer {
  readonly httpStatus: number;
  readonly grpcStatus: number;
  readonly message: string;
  readonly location?: string;
}

export interface PolicyRoute {
  /** For the log, such as `HTTPRoute "books"`. */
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

/** Requests a second. Zero is no limit. */
export interface RateLimit {
  readonly name: string;
  readonly total: number;
  readonly identity: number;
  /** The identities of one override share its bucket. */
  readonly overrides: readonly { readonly rate: number; readonly identities: readonly string[] }[];
}

export interface PortPolicy {
  /** For the log, such as `Server "web"`. */
  readonly name: string;
  readonly protocol: string;
  readonly labels: Readonly<Record<string, string>>;
  /** The local addresses that may be called, as `addressBits` gives them. Empty is all. */
  readonly addresses: readonly string[];
  readonly authorizations: readonly Authorization[];
  /** Best match first. Unset if callers are judged by the connection, not by the request. */
  readonly rules: readonly Rule[] | undefined;
  readonly rateLimit?: RateLimit | undefined;
}

export const isUri = (identity: string): boolean => identity.includes(':');

function admits({ networks, callers }: Authorization, { peer, identity, bits }: Caller): boolean {
  const holds = (range: string): boolean => bits.startsWith(range);
  if (!networks.some(({ range, except }) => holds(range) && !except.some(holds))) return false;
  if (callers === 'any') return true;
  if (callers === 'tls') return peer.secure;
  if (identity === undefined) return false;
  if (callers.identities.has(identity)) return true;
  return !isUri(identity) && callers.suffixes.some(suffix => `.${identity}`.endsWith(suffix));
}

type Access = 'allowed' | 'audited' | 'denied';

export function accessOf(caller: Caller, policy: PortPolicy, route?: PolicyRoute): Access {
  let access: Access = 'denied';
  for (const list of [route?.authorizations ?? [], policy.authorizations]) {
    for (const authorization of list) {
      if (!admits(authorization, caller)) continue;
      if (!authorization.isAudit) return 'allowed';
      access = 'audited';
    }
  }
  return access;
}
