const MAX_QUOTED_LENGTH = 200;
const MAX_LISTED = 10;

/** Escapes what could forge a log line or steer a terminal: controls and direction marks. */
export function printable(text: string): string {
  return text.replace(
    // eslint-disable-next-line no-control-regex
    /[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]/g,
    character => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`,
  );
}

export function truncate(text: string, length: number): string {
  return text.length > length
    ? `${text.slice(0, length).replace(/[\ud800-\udbff]$/, '')}...`
    : text;
}

/** Keeps both ends, which matter in a field's path and its problem. */
export function truncateMiddle(text: string, length: number): string {
  if (text.length <= length) return text;
  return truncate(text, length / 2) + text.slice(-length / 2).replace(/^[\udc00-\udfff]/, '');
}

/** Quotes text from a user or a control plane, cut to a length that suits a message. */
export function quote(text: string): string {
  return `"${printable(truncate(text, MAX_QUOTED_LENGTH))}"`;
}

/** Joins the first few items, and counts the rest. */
export function listSome<T>(items: readonly T[], describe: (item: T) => string): string {
  const listed = items.slice(0, MAX_LISTED).map(describe).join(', ');
  return items.length > MAX_LISTED ? `${listed} and ${items.length - MAX_LISTED} more` : listed;
}

/** `edsClusterConfig` as an operator writes it: `eds_cluster_config`. */
export function snakeCase(name: string): string {
  return name.replace(/[A-Z]/g, letter => `_${letter.toLowerCase()}`);
}

/** The socket's own error, without the wrapping and time stamps that grpc-js adds to it. */
export function connectionFailure(details: string): string {
  return truncate(details, 500)
    .replace(/^No connection established\. Last error: /, '')
    .replace(/\.? Resolution note: $/, '')
    .replace(/^Error: /, '')
    .replace(/ \(\d{4}-\d\d-\d\dT[\d:.]+Z\)/, '')
    .trim();
}

/** What is left of a key or an enum value once its spelling is set aside. */
export function fold(name: string): string {
  return name.replace(/[\s_-]/g, '').toLowerCase();
}

export function plural(count: number, noun: string): string {
  return `${count} ${noun}${count === 1 ? '' : 's'}`;
}

/** `Cluster`, for `type.googleapis.com/envoy.config.cluster.v3.Cluster`. */
export function kindOf(typeUrl: string): string {
  return typeUrl.slice(typeUrl.lastIndexOf('.') + 1);
}
