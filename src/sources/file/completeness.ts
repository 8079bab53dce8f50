// Whether a file that was written in place is all there. Half of a YAML list is a valid list, and
// would delete the other half.
import { isDeepStrictEqual } from 'node:util';
import { isObject } from '../../util/objects';

/** JSON parses only once its last brace is there, and YAML can say with `...` that it has ended. */
export function marksItsEnd(text: string): boolean {
  return /^\s*(\{|\/[/*])/.test(text) || text.trimEnd().endsWith('\n...');
}

/** As much of a document as `keepsEnding` reads, so that the rest need not be kept. */
export function endingOf(document: unknown): unknown {
  if (!isObject(document) || !Array.isArray(document.resources)) return document;
  return { ...document, resources: document.resources.slice(-1) };
}

/** Whether what came last in `before`, at every depth, is in `after`. A cut loses that first. */
export function keepsEnding(before: unknown, after: unknown): boolean {
  if (isObject(before)) {
    const key = Object.keys(before).at(-1);
    return isObject(after) && (key === undefined || keepsEnding(before[key], after[key]));
  }
  if (!Array.isArray(before)) return before === null || (after !== undefined && after !== null);
  if (!Array.isArray(after)) return false;
  const last: unknown = before.at(-1);
  if (last === undefined || after.some(item => isDeepStrictEqual(item, last))) return true;
  const id = idOf(last);
  if (id === undefined) return after.length >= before.length && keepsEnding(last, after.at(-1));
  const index = after.findIndex(item => idOf(item) === id);
  return index >= 0 && (index < after.length - 1 || keepsEnding(last, after[index]));
}

function idOf(item: unknown): string | undefined {
  if (!isObject(item)) return undefined;
  const name = item.name ?? item.cluster_name ?? item.clusterName;
  return name === undefined ? undefined : JSON.stringify([item['@type'], name]);
}
