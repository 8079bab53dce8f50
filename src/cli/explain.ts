import { Caller } from '../inspect/explain/caller';
import { ExplanationBuilder, INBOUND } from '../inspect/explain/report';
import { type Asked, ExplainedRequest } from '../inspect/explain/request';
import type {
  ExplainedCaller,
  ExplainedCluster,
  ExplainedFilter,
  ExplainedLink,
  ExplainOptions,
  Explanation,
} from '../inspect/explain/types';
import { withoutScheme } from '../linkerd/addresses';
import { WORDING } from '../linkerd/explain';
import { percent } from '../routing/describe';
import { XdsError } from '../util/errors';
import { type ConnectOptions, isLinkerd, withClient } from './connect';
import { bad, bold, dim, good, type Part, type Terminal, warn } from './terminal';

type Options = ConnectOptions & Omit<ExplainOptions, 'timeoutMs' | 'signal'>;

/** The flags that describe a caller, as commander gives them. */
export interface CallerFlags extends Pick<
  ExplainedCaller,
  'destination' | 'tls' | 'identity' | 'alpn' | 'tcp'
> {
  readonly inbound?: boolean;
  readonly source?: string;
  readonly sni?: string;
  readonly claims?: string;
  readonly listener?: string;
}

const MAX_ENDPOINTS = 10;
const MARKS: Record<ExplainedLink['state'], Part> = {
  ok: good('ok     '),
  warning: warn('warning'),
  broken: bad('BROKEN '),
  unchecked: dim('-      '),
};
const VERDICTS: Record<ExplainedFilter['verdict'], Part> = {
  allows: good(' allows'),
  refuses: bad('REFUSES'),
  undecided: warn('      ?'),
};
/** The fields of a caller whose flags have other names. */
const FLAGS: Record<string, string> = { address: 'source', port: 'source', serverName: 'sni' };
const NAME_WIDTH = 12;
const UNDER_SUMMARY = ' '.repeat(11 + NAME_WIDTH);

/** Gives undefined unless one of the flags asks about a served port. */
export function callerOf(flags: CallerFlags): ExplainedCaller | undefined {
  const { inbound, listener, source, destination, tls, identity, sni, alpn, claims, tcp } = flags;
  const [, v6, v4, port] = /^(?:\[(.+)\]|([^:]+))(?::(\d+))?$/.exec(source ?? '') ?? [];
  const caller = {
    address: v6 ?? v4 ?? source,
    port: port === undefined ? undefined : Number(port),
    ...{ destination, tls, identity, serverName: sni, alpn, tcp },
    claims: claims === undefined ? undefined : parseClaims(claims),
  };
  const isAsked = [inbound, listener, ...Object.values(caller)].some(each => each !== undefined);
  return isAsked ? caller : undefined;
}

/** What is not an object is refused later, with no quotation, since it may be a whole token. */
function parseClaims(text: string): ExplainedCaller['claims'] {
  try {
    return JSON.parse(text) as ExplainedCaller['claims'];
  } catch {
    return text as never;
  }
}

function reportOn(target: string, options: Options): ExplanationBuilder<Asked> {
  return options.caller
    ? new ExplanationBuilder(new Caller(target, options), INBOUND)
    : new ExplanationBuilder(new ExplainedRequest(target, options));
}

/** Why there can be no such request, in the command line's terms. */
export function faultOfRequest(target: string, options: Options): string | undefined {
  if (options.caller && isLinkerd(target, options))
    return 'a caller can be explained only under xDS';
  try {
    reportOn(target, options);
    return undefined;
  } catch (error) {
    if (!(error instanceof TypeError)) throw error;
    return error.message
      .replace(/^`(?:caller\.)?(\w+)`/, (_, name: string) => `--${FLAGS[name] ?? name}`)
      .replace(/^(The|A) /, word => word.toLowerCase());
  }
}

/** Resolves to whether the request would get through. */
export async function runExplain(
  target: string,
  options: Options,
  terminal: Terminal,
): Promise<boolean> {
  const { path, headers, method, probe, caller, listener, timeout: timeoutMs } = options;
  const asked = { path, headers, method, probe, caller, listener, timeoutMs };
  const explanation = await withClient(target, options, terminal, xds =>
    terminal.waiting('Following the chain', xds.explain(target, asked)),
  ).catch((error: unknown) => {
    if (!(error instanceof XdsError)) throw error;
    const isXds = !isLinkerd(target, options);
    const report = reportOn(isXds ? target : withoutScheme(target), options);
    report.fail({ error, share: 1 });
    return report.finish(isXds ? undefined : WORDING);
  });
  if (options.json) terminal.json(explanation);
  else print(explanation, terminal);
  return !explanation.broken;
}

/** The verdict comes last, where the eye lands. */
function print(explanation: Explanation, out: Terminal): void {
  const { target, request, links, clusters, omitted, broken } = explanation;
  const kind = { grpc: 'gRPC', http: request.method, tcp: 'TCP' }[request.protocol];
  out.line(bold(target), `  ${kind} ${request.path}`.trimEnd());
  out.line();
  for (const { name, state, summary, notes } of links) {
    const text = name === broken?.link ? broken.code : summary;
    const label = text ? name.padEnd(NAME_WIDTH) : name;
    out.line('  ', MARKS[state], '  ', state === 'unchecked' ? dim(label) : label, text);
    for (const note of notes) out.line(UNDER_SUMMARY, state === 'ok' ? dim(note) : note);
  }
  printRoutes(explanation, out);
  printFilters(explanation.served?.filters ?? [], out);
  if (clusters.length > 0) heading(target.startsWith('linkerd:') ? 'Backends' : 'Clusters', out);
  for (const cluster of clusters) printCluster(cluster, out);
  printOmitted(omitted.clusters, 'clusters', out);
  out.line();
  if (!broken) {
    const warned = links.filter(({ state }) => state === 'warning').map(({ name }) => name);
    const caveat = warned.length > 0 && warn(` See the warnings at: ${warned.join(', ')}.`);
    return out.line(good('No link is broken.'), caveat);
  }
  const part = broken.share < 1 - 1e-9 ? `, for ${percent(broken.share)} of requests` : '';
  out.line(bad(`Broken at ${broken.link}${part}: `), broken.message);
  out.line(bold('Next: '), broken.check);
}

function printRoutes({ routes, passedOver, omitted }: Explanation, out: Terminal): void {
  const rows = [...routes, ...passedOver].sort((a, b) => a.index - b.index);
  if (rows.length > 0) heading('Routes', out);
  for (const row of rows) {
    const title = `#${row.index} ${row.name && `${row.name}: `}${row.match}`;
    if ('why' in row) out.line(dim(`${column('no')}${title} (${row.why})`));
    else out.line(bold(column(percent(row.share))), title, ' -> ', bold(row.action));
  }
  printOmitted(omitted.passedOver, 'routes that do not match', out);
  printOmitted(omitted.routes, 'routes that take a fraction', out);
}

function printFilters(filters: readonly ExplainedFilter[], out: Terminal): void {
  if (filters.length > 0) heading('Filters', out);
  for (const { name, kind, verdict, reason, share } of filters) {
    const scope = [kind === 'network' && 'network', share < 1 && percent(share)].filter(Boolean);
    const title = scope.length > 0 ? `${name} (${scope.join(', ')})` : name;
    out.line(VERDICTS[verdict], '  ', bold(title), reason && `: ${reason}`);
  }
}

function printCluster(cluster: ExplainedCluster, out: Terminal): void {
  const { name, share, error, endpoints, omittedEndpoints } = cluster;
  out.line(bold(column(percent(share))), bold(name), error && bad(`  ${error.code}`));
  const shown = endpoints.slice(0, MAX_ENDPOINTS);
  const width = Math.max(...shown.map(({ address }) => address.length));
  for (const { address, share, state, failure, member, priority, locality, health } of shown) {
    const isMarked = health !== 'HEALTHY' && health !== 'UNKNOWN';
    const place = [member, locality.replace(/^\/+/, ''), priority > 0 && `priority ${priority}`];
    out.line(
      `${column('')}${percent(share).padStart(6)}  ${address.padEnd(width)}  `,
      state === 'up' && good('up'),
      state === 'down' && bad(`down: ${failure}`),
      state === 'unknown' && dim('not tried'),
      isMarked && warn(`  ${health}`),
      place.some(Boolean) && dim(`  ${place.filter(Boolean).join(', ')}`),
    );
  }
  printOmitted(endpoints.length - shown.length + omittedEndpoints, 'endpoints', out);
}

function heading(text: string, out: Terminal): void {
  out.line();
  out.line(bold(text));
}

function printOmitted(count: number, what: string, out: Terminal): void {
  if (count > 0) out.line(dim(`${column('')}and ${count} more ${what}`));
}

function column(text: string): string {
  return `${text.padStart(7)}  `;
}
