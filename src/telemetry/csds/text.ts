import { REDACTED } from '../../routing/describe';

/** JSON of a shape that we do not know: its keys, numbers and booleans stay, and its text goes. */
export function withoutText(json: unknown): unknown {
  if (typeof json === 'string') return REDACTED;
  if (Array.isArray(json)) return json.map(withoutText);
  if (!json || typeof json !== 'object') return json;
  return Object.fromEntries(Object.entries(json).map(([key, value]) => [key, withoutText(value)]));
}
