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

/** The order is the configuration's, unless that could leave a problem for a later page. */
function* findPaths(all: readonly Path[], needle: string, query: Query): Generator<void, Path[]> {
  const found: Path[] = [];
  const troubled = new Set<Path>();
  for (const path of all) {
    yield;
    const nodes = [path.listener, path.route, path.cluster];
    if (needle && !nodes.some(node => node?.text.includes(needle))) continue;
    found.push(path);
    if (nodes.some(node => node?.troubled)) troubled.add(path);
  }
  if (query.onlyProblems) return [...troubled];
  if (found.length <= PATHS_PER_PAGE) return found;
  return [...troubled, ...found.filter(path => !troubled.has(path))];
}

/** `unready` is what `/ready` would say. */
export function* viewOf(
  snapshot: Snapshot,
  query: Query,
  unready: readonly string[],
): Generator<void, View> {
  const { graph, nodeId, linkerd, totals, sources, problems } = snapshot;
  const needle = query.search
    .trim()
    .toLowerCase()
    .replace(/^"(.+)"$/, '\n$1\n');
  const paths = yield* findPaths(graph.paths, needle, query);
  const pages = Math.max(Math.ceil(paths.length / PATHS_PER_PAGE), 1);
  const page = Math.min(query.page, pages - 1);
  const shown = paths.slice(page * PATHS_PER_PAGE, (page + 1) * PATHS_PER_PAGE);
  const badge = bad('not ready');
  const first = unready.map((message): Problem => ({ badge, subject: 'This process', message }));
  return {
    nodeId,
    linkerd,
    ready: unready.length === 0,
    ageMs: Math.round(monotonicNow() - snapshot.takenAt),
    sources: sources
      .filter((source, i) => i < MAX_SOURCES || isTrouble(source.badge))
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
