import type { PathMatcher, StringMatcher } from './model/matchers';

export function matchesString(matcher: StringMatcher | PathMatcher, text: string): boolean {
  if (matcher.kind === 'regex') return matcher.regex.matches(text);
  const { value } = matcher;
  const subject = matcher.ignoreCase ? text.toLowerCase() : text;
  switch (matcher.kind) {
    case 'exact':
      return subject === value;
    case 'prefix':
      return subject.startsWith(value);
    case 'suffix':
      return subject.endsWith(value);
    case 'contains':
      return subject.includes(value);
    case 'segments':
      return subject.startsWith(value) && (subject[value.length] ?? '/') === '/';
  }
}

export function textMatcher<Kind>(
  kind: Kind,
  value: string,
  ignoreCase: boolean,
): { kind: Kind; value: string; ignoreCase: boolean } {
  return { kind, value: ignoreCase ? value.toLowerCase() : value, ignoreCase };
}
