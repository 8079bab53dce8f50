// Names of the form xdstp://authority/type/id?parameters (gRFC A47).

export function isXdstp(name: string): boolean {
  return name.startsWith('xdstp:');
}

/** The one spelling of a name: two that differ only in the order of their parameters are equal. */
export function canonicalName(name: string): string {
  if (!isXdstp(name)) return name;
  const [, base, query, directives] = /^([^?#]*)\?([^#]*)(.*)$/s.exec(name) ?? [];
  if (query === undefined) return name;
  const sorted = query
    .split('&')
    .filter(Boolean)
    .map(text => ({ text, key: text.split('=', 1).join('') }))
    .sort((a, b) => Number(a.key > b.key) - Number(a.key < b.key))
    .map(({ text }) => text);
  return `${base}${sorted.length > 0 ? '?' : ''}${sorted.join('&')}${directives}`;
}

/** Of an `xdstp:` name. It is empty if the name has none. */
export function authorityOf(name: string): string {
  return percentDecode(/^xdstp:\/\/([^/?#]*)/.exec(name)?.[1] ?? '');
}

/** Text that is not valid percent-encoding stands for itself. */
export function percentDecode(text: string): string {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

/** Escapes all that RFC 3986, section 3.3, does not allow in a path. Slashes stay. */
export function percentEncode(text: string): string {
  return text.replace(/[^\w.~!$&'()*+,;=:@/-]+/g, run =>
    Buffer.from(run).toString('hex').toUpperCase().replace(/../g, '%$&'),
  );
}

/** Puts `text` in place of each `%s` of a Listener name template. */
export function fillTemplate(template: string, text: string): string {
  const filling = isXdstp(template) ? percentEncode(text) : text;
  return template.replaceAll('%s', () => filling);
}
