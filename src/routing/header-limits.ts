// What a connection manager allows of a request's headers. `flat` alternates names and values.
import type { GatewaySettings } from '../resources/model/http-settings';
import { quote } from '../util/text';

/** What the request has too much of, to follow "has". `target` is any path that `flat` lacks. */
export function findExcess(
  flat: readonly string[],
  target: string,
  { maxHeaderBytes, maxHeaderCount = Infinity }: GatewaySettings,
): string | undefined {
  if (flat.length / 2 > maxHeaderCount) return 'more headers than `max_headers_count`';
  if (!maxHeaderBytes) return undefined;
  const size = flat.reduce((sum, text) => sum + text.length, target.length);
  return size > maxHeaderBytes ? 'headers over `max_request_headers_kb`' : undefined;
}

/** Drops the headers whose names have one, or else says what is refused, to follow "has". */
export function applyUnderscores(
  flat: readonly string[],
  drop: (names: ReadonlySet<string>) => void,
  { underscores = 'allow' }: GatewaySettings,
): string | undefined {
  if (underscores === 'allow') return undefined;
  const names = flat.filter((text, i) => i % 2 === 0 && text.includes('_'));
  if (names.length === 0) return undefined;
  if (underscores === 'drop') return void drop(new Set(names));
  return `the header ${quote(names[0] as string)}, and underscores are rejected`;
}
