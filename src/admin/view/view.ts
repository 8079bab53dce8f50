import { monotonicNow } from '../../util/clock';
import { printable, truncateMiddle } from '../../util/text';
import { bad, isTrouble } from './badges';
import { Cards } from './cards';
import type { Path } from './graph';
import type { Problem, Query, View } from './model';
import type { Snapshot } from './snapshots';

const PATHS_PER_PAGE = 25;
const MAX_PROBLEMS = 30;
const MAX_SOURCES = 6;
const MAX_TEXT_LENGTH = 1000;

export function parseQuery(parameters: URLSearchParams): Query {
  return {
    search: parameters.get('search') ?? '',
    onlyProblems: parameters.get('onlyProblems') === 'true',
    page: Math.max(Math.floor(Number(parameters.get('page'))) || 0, 0),
    selected: parameters.get('selected') ?? '',
    expanded: parameters.get('expanded') ?? '',
  };
}

/** The order is the configuration's, unless that could leave a problem for a later page. */
function* findPaths(
  all: readonly Path[],
  needle: string,
  onlyProblems: boolean,
): Generator<void, Path[]> {
  const found: Path[] = [];
  const troubled: Path[] = [];
  const fine: Path[] = [];
  for (const path of all) {
    yield;
    const nodes = [path.listener, path.route, path.cluster];
    if (needle && !nodes.some(node => node?.text.includes(needle))) continue;
    found.push(path);
    (nodes.some(node => node?.troubled) ? troubled : fine).push(path);
  }
  if (onlyProblems) return troubled;
  return found.length > PATHS_PER_PAGE ? troubled.concat(fine) : found;
}

/** `unready` is what `/ready` would say. */
export function* viewOf(
  snapshot: Snapshot,
  query: Query,
  unready: readonly string[],
): Generator<void, View> {
  const { graph, nodeId, totals, sources, problems } = snapshot;
  const needle = query.search
    .trim()
    .toLowerCase()
    .replace(/^"(.+)"$/, '\n$1\n');
  const paths = yield* findPaths(graph.paths, needle, query.onlyProblems);
  const pages = Math.max(Math.ceil(paths.length / PATHS_PER_PAGE), 1);
  const page = Math.min(query.page, pages - 1);
  const shown = paths.slice(page * PATHS_PER_PAGE, (page + 1) * PATHS_PER_PAGE);
  const first = unready.map((message): Problem => ({
    badge: bad('not ready'),
    subject: 'This process',
    message,
  }));
  return {
    nodeId,
    linkerd: snapshot.linkerd,
    ready: unready.length === 0,
    ageMs: Math.round(monotonicNow() - snapshot.takenAt),
    sources: sources
      .filter(({ badge }, i) => i < MAX_SOURCES || isTrouble(badge))
      .slice(0, 2 * MAX_SOURCES),
    totals,
    problems: first.concat(problems).slice(0, MAX_PROBLEMS),
    problemCount: first.length + problems.length,
    cards: new Cards(graph, query, needle).of(shown),
    paths: paths.length,
    page,
    pages,
  };
}

/** Every string is cut to a bounded length, and shows its controls and direction overrides. */
export function serialize(view: View): string {
  return JSON.stringify(view, (_key, value: unknown) =>
    typeof value === 'string' ? printable(truncateMiddle(value, MAX_TEXT_LENGTH)) : value,
  );
}
