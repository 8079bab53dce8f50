import type { XdsError, XdsErrorCode } from '../../util/errors';
import { printable } from '../../util/text';
import { ADVICE } from './advice';
import type { ExplainedRequest } from './request';
import type {
  ExplainedCluster,
  ExplainedLink,
  ExplainedRoute,
  Explanation,
  LinkName,
  PassedRoute,
} from './types';

const LINKS: readonly LinkName[] = [
  'bootstrap',
  'connection',
  'version',
  'ack',
  'references',
  'route',
  'endpoints',
  'identity',
  'policy',
];
const MAX_NOTES = 10;
const MAX_ROUTES = 20;
const MAX_CLUSTERS = 50;

export type Advice = Readonly<Partial<Record<XdsErrorCode, string>>>;

export interface Fault {
  readonly error: XdsError;
  /** Of all requests. */
  readonly share: number;
  /** In place of those that go with the error's code. */
  readonly link?: LinkName;
  readonly check?: string | undefined;
}

/** Gathers what a walk finds, in any order. */
export class Report {
  readonly routes: ExplainedRoute[] = [];
  readonly clusters: ExplainedCluster[] = [];
  passedOver: readonly PassedRoute[] = [];
  omittedPassedOver = 0;
  private readonly faults = new Map<LinkName, Fault[]>();
  private readonly summaries = new Map<LinkName, string>();
  private readonly notes = new Map<LinkName, Set<string>>();
  private readonly warnings = new Map<LinkName, Set<string>>();

  constructor(readonly request: ExplainedRequest) {}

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
    const link = fault.link ?? ADVICE[fault.error.code][0];
    if (!this.faults.get(link)?.push(fault)) this.faults.set(link, [fault]);
  }

  /** `advice` says what to check, for the errors where this kind of mesh differs from xDS. */
  finish(advice: Advice = {}): Explanation {
    const { target, protocol, method, host, path } = this.request;
    for (const faults of this.faults.values()) faults.sort((a, b) => b.share - a.share);
    const clusters = this.clusters.toSorted((a, b) => b.share - a.share);
    const explanation: Explanation = {
      target,
      request: { protocol, method, host, path },
      broken: this.firstBroken(advice),
      links: LINKS.map(name => this.link(name)),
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

  private firstBroken(advice: Advice): Explanation['broken'] {
    for (const link of LINKS) {
      const faults = this.faults.get(link) ?? [];
      if (!faults[0]) continue;
      const { error, check = advice[error.code] ?? ADVICE[error.code][1] } = faults[0];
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
