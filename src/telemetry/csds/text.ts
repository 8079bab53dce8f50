import { namesCredential } from '../../routing/describe';

export const REDACTED = '[redacted]';

/** Takes out what gives itself away in any text: a private key, and the credentials of a URL. */
export function scrub(text: string): string {
  if (text.includes('PRIVATE KEY-----')) return REDACTED;
  if (!/[@=]/.test(text)) return text;
  return text
    .replace(/\/\/[^/\s]*@/g, `//${REDACTED}@`)
    .replace(/([?&])([^=?&#\s]+)=[^?&#\s]+/g, (all, mark: string, name: string) =>
      namesCredential(name) ? `${mark}${name}=${REDACTED}` : all,
    );
}

/** JSON of a shape that we do not know: its keys, numbers and booleans stay, and its text goes. */
export function withoutText(json: unknown): unknown {
  if (typeof json === 'string') return REDACTED;
  if (Array.isArray(json)) return json.map(withoutText);
  if (!json || typeof json !== 'object') return json;
  return Object.fromEntries(Object.entries(json).map(([key, value]) => [key, withoutText(value)]));
}
