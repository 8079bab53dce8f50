import { matchesString } from '../resources/matchers';
import type { HeaderEdits } from '../resources/model/http';
import { evaluate, type Facts } from './header-values';
import type { RoutePlan } from './route-plan';
import type { StreamResponse } from './stream';

/** The headers of a request or a response, by their names in lower case. */
export interface EditableHeaders {
  /** Repeated headers are joined with commas. */
  get(name: string): string | undefined;
  all(name: string): readonly string[];
  add(name: string, value: string): void;
  set(name: string, value: string): void;
  remove(name: string): void;
  removeWhere(isUnwanted: (name: string) => boolean): void;
  /** Lists each line, in order. */
  pairs(): [name: string, value: string][];
}

/** Envoy keeps each of these as one line, and many servers would read only the first of two. */
const SINGLE_LINE = new Set([
  'accept',
  'authorization',
  'content-type',
  'user-agent',
  'via',
  'x-forwarded-for',
  'x-forwarded-host',
  'x-forwarded-port',
  'x-forwarded-proto',
  'x-request-id',
]);

/**
 * Applies each level in turn. Within one, as in Envoy, removals come first, values and conditions
 * see none of the level's own additions, and overwrites come before appends.
 */
export function applyEdits(
  levels: readonly HeaderEdits[],
  headers: EditableHeaders,
  facts: Facts,
): void {
  for (const { remove, removeMatching: matcher, add } of levels) {
    if (matcher) headers.removeWhere(name => isEditable(name) && matchesString(matcher, name));
    for (const name of remove) headers.remove(name);
    const overwrites: [string, string][] = [];
    const appends: [string, string][] = [];
    for (const { name, value: parts, action, keepEmpty } of add) {
      if (action === 'add_if_absent' && headers.get(name) !== undefined) continue;
      if (action === 'overwrite_if_present' && headers.get(name) === undefined) continue;
      const value = evaluate(parts, facts);
      if (value === '' && !keepEmpty) continue;
      const isAppend = action === 'append' || action === 'add_if_absent';
      (isAppend ? appends : overwrites).push([name, value]);
    }
    for (const [name, value] of overwrites) headers.set(name, value);
    for (const [name, value] of appends) append(headers, name, value);
  }
}

const isEditable = (name: string): boolean => !name.startsWith(':') && name !== 'host';

/** Applies a route's edits to the response that its request gets. */
export function editResponse(
  route: RoutePlan,
  request: Facts['request'],
  response: StreamResponse,
): void {
  if (route.responseEdits.length === 0) return;
  applyEdits(route.responseEdits, response.headers, { request, route, response });
}

export function append(headers: EditableHeaders, name: string, value: string): void {
  const before = SINGLE_LINE.has(name) ? headers.get(name) : undefined;
  if (before) headers.set(name, `${before},${value}`);
  else headers.add(name, value);
}
