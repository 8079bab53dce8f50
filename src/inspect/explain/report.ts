import type { XdsError, XdsErrorCode } from '../../util/errors';
import { printable } from '../../util/text';
import type { Asked, ExplainedRequest } from './request';
import type {
  ExplainedCluster,
  ExplainedFilter,
  ExplainedLink,
  ExplainedRoute,
  Explanation,
  LinkName,
  PassedRoute,
} from './types';

const TO_RESOURCES = ['bootstrap', 'connection', 'version', 'ack', 'references'] as const;
const OUTBOUND: readonly LinkName[] = [...TO_RESOURCES, 'route', 'endpoints', 'identity', 'policy'];
export const INBOUND: readonly LinkName[] = [
  ...TO_RESOURCES,
  'chain',
  'identity',
  'route',
  'policy',
];
const MAX_NOTES = 10;
const MAX_ROUTES = 20;
const MAX_FILTERS = 200;
const MAX_CLUSTERS = 50;

const BACKEND = "Check the backends' logs";

/** The link that each error breaks, and what to check. */
export const ADVICE: Readonly<Record<XdsErrorCode, readonly [LinkName, string]>> = {
  BOOTSTRAP_MISSING: [
    'bootstrap',
    'Check that GRPC_XDS_BOOTSTRAP is set for this process, and that its file is mounted',
  ],
  BOOTSTRAP_INVALID: ['bootstrap', 'Correct it; `xds-mesh validate FILE` checks one offline'],
  TARGET_INVALID: [
    'bootstrap',
    'Write the target as xds:///name. Any authority must be in the bootstrap',
  ],
  AUTHORITY_UNKNOWN: ['bootstrap', "Add the authority to the bootstrap's `authorities`"],
  NO_SOURCE: ['bootstrap', 'Give the bootstrap a source for it, or list it as a static resource'],
  SERVER_UNREACHABLE: [
    'connection',
    'Check that the control plane is running, and that this host can reach its address',
  ],
  STREAM_FAILED: [
    'connection',
    "Check the bootstrap's `api_type` and credentials, and the control plane's log for this node id",
  ],
  FILE_UNUSABLE: ['connection', 'Check that the file exists, and run `xds-mesh validate` on it'],
  POLL_FAILED: ['connection', "Check the REST server's address, and its log for this node id"],
  CLIENT_CLOSED: ['connection', 'Keep the XdsClient open for as long as it is in use'],
  UNSUPPORTED_VERSION: ['version', 'Have the control plane serve the v3 API'],
  RESOURCE_EXPIRED: ['version', 'Check that the control plane sends heartbeats within the TTL'],
  RESOURCE_INVALID: ['ack', 'Correct that field on the control plane'],
  LISTENER_MISMATCH: ['ack', "Check the Listener's address against the one that is bound"],
  RESOURCE_NOT_FOUND: [
    'references',
    'Check the spelling of the name, and that the control plane serves it to this node id',
  ],
  RESOURCE_REMOVED: ['references', 'Restore it on the control plane, or stop referring to it'],
  RESOURCE_TIMEOUT: [
    'references',
    'Check that the control plane serves it to this node id, and is not overloaded',
  ],
  RESOURCE_UNAVAILABLE: ['references', "Check the control plane's log for the error that it gave"],
  WAIT_ABORTED: [
    'references',
    'Check its name and the node id, or wait longer: a missing resource is known only after 15 s',
  ],
  NO_SCOPE: ['route', "Send the headers that make up a scope's key, or add a scope for them"],
  NO_VIRTUAL_HOST: ['route', "Add the host to a virtual host's `domains`, with any port it has"],
  NO_ROUTE: ['route', "Compare the request's path and headers with the routes, or add a route"],
  UNSUPPORTED_ACTION: ['route', 'Give the route an action that this kind of request can follow'],
  REQUEST_INVALID: ['route', 'Correct the request'],
  DNS_FAILED: ['endpoints', "Check that the cluster's host name resolves from this host"],
  NO_ENDPOINTS: [
    'endpoints',
    'Check that the service has running instances, and that the control plane has found them',
  ],
  NO_HEALTHY_ENDPOINTS: ['endpoints', "Check the backends' readiness and health checks"],
  ENDPOINTS_UNREACHABLE: [
    'endpoints',
    'Check that the backends listen on those addresses, and that no firewall is in the way',
  ],
  UPSTREAM_FAILED: ['endpoints', BACKEND],
  UPSTREAM_TIMEOUT: ['endpoints', BACKEND],
  CERTIFICATE_UNAVAILABLE: [
    'identity',
    "Check the bootstrap's `certificate_providers`, or the SDS secrets, and that none has expired",
  ],
  HANDSHAKE_FAILED: [
    'identity',
    "Check that each side trusts the other's CA, and the cluster's subject alternative names",
  ],
  DROPPED: ['policy', "Lower `policy.drop_overloads` in the cluster's endpoints"],
  CIRCUIT_OPEN: ['policy', 'Raise `circuit_breakers.thresholds`, or find why calls are piling up'],
  POLICY_FAILED: ['policy', "Check the cluster's load-balancing policy"],
  FILTER_FAILED: ['policy', "Check that filter in the Listener, and the route's override of it"],
};

/** How a mesh that is not xDS writes its targets, and what to check where that differs. */
export interface MeshWording {
  readonly scheme: string;
  readonly advice: Readonly<Partial<Record<XdsErrorCode, string>>>;
}

export interface Fault {
  readonly error: XdsError;
  /** It is a share of all requests. */
  readonly share: number;
  /** These replace those that go with the error's code. */
  readonly link?: LinkName;
  readonly check?: string | undefined;
}

/** Gathers what a walk finds, in any order. */
export class ExplanationBuilder<Request extends Asked = ExplainedRequest> {
  readonly routes: ExplainedRoute[] = [];
  readonly clusters: ExplainedCluster[] = [];
  readonly filters: ExplainedFilter[] = [];
  served: Omit<NonNullable<Explanation['served']>, 'filters'> | undefined;
  passedOver: readonly PassedRoute[] = [];
  omittedPassedOver = 0;
  private readonly faults = new Map<LinkName, Fault[]>();
  private readonly summaries = new Map<LinkName, string>();
  private readonly notes = new Map<LinkName, Set<string>>();
  private readonly warnings = new Map<LinkName, Set<string>>();

  constructor(
    readonly request: Request,
    private readonly links = OUTBOUND,
  ) {}

  /** Says that a link was looked at, and what was seen. */
  checked(link: LinkName, summary: string): void {
    this.summaries.set(link, summary);
  }

  note(link: LinkName, text: string): void {
    this.notes.set(link, (this.notes.get(link) ?? new Set<string>()).add(text));
  }

  /** Something is amiss, and requests get past it. */
  warn(link: LinkName, text: string): void {
    this.warnings.set(link, (this.warnings.get(link) ?? new Set<string>()).add(text));
  }

  fail(fault: Fault): void {
    const usual = fault.link ?? ADVICE[fault.error.code][0];
    // A served port has no endpoints, and a fault must not be lost for want of its link.
    const link = this.links.includes(usual) ? usual : 'policy';
    if (!this.faults.get(link)?.push(fault)) this.faults.set(link, [fault]);
  }

  finish(wording?: MeshWording): Explanation {
    const { target, protocol, method, host, path } = this.request;
    for (const faults of this.faults.values()) faults.sort((a, b) => b.share - a.share);
    const clusters = this.clusters.toSorted((a, b) => b.share - a.share);
    const explanation: Explanation = {
      target: target.replace(/^xds:/, `${wording?.scheme ?? 'xds'}:`),
      request: { protocol, method, host, path },
      broken: this.firstBroken(wording),
      links: this.links.map(name => this.link(name)),
      served: this.served && { ...this.served, filters: this.filters.slice(0, MAX_FILTERS) },
      // The last is the one that wins.
      routes: this.routes.filter((_, i) => i < MAX_ROUTES - 1 || i === this.routes.length - 1),
      passedOver: this.passedOver,
      clusters: clusters.slice(0, MAX_CLUSTERS),
      omitted: {
        routes: Math.max(this.routes.length - MAX_ROUTES, 0),
        passedOver: this.omittedPassedOver,
        clusters: Math.max(clusters.length - MAX_CLUSTERS, 0),
      },
    };
    return JSON.parse(JSON.stringify(explanation)) as Explanation;
  }

  private firstBroken(wording: MeshWording | undefined): Explanation['broken'] {
    for (const link of this.links) {
      const faults = this.faults.get(link) ?? [];
      if (!faults[0]) continue;
      const { error, check = wording?.advice[error.code] ?? ADVICE[error.code][1] } = faults[0];
      const share = faults.reduce((sum, fault) => sum + fault.share, 0);
      return { link, code: error.code, message: error.message, check, share: Math.min(share, 1) };
    }
    return undefined;
  }

  private link(name: LinkName): ExplainedLink {
    const [fault, ...others] = new Set(this.faults.get(name)?.map(({ error }) => error.message));
    const summary = fault ?? this.summaries.get(name);
    const warnings = [...(this.warnings.get(name) ?? [])].filter(text => !fault?.includes(text));
    const all = [...others, ...warnings, ...(this.notes.get(name) ?? [])];
    const notes = all.slice(0, MAX_NOTES).map(printable);
    if (all.length > MAX_NOTES) notes.push(`and ${all.length - MAX_NOTES} more`);
    const unbroken = warnings.length > 0 ? 'warning' : summary ? 'ok' : 'unchecked';
    return { name, state: fault ? 'broken' : unbroken, summary: printable(summary ?? ''), notes };
  }
}
