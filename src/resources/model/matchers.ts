/** An RE2 expression. It runs in time linear in its input. */
export interface Regex {
  readonly source: string;
  /** Whether the whole of `text` matches. */
  matches(text: string): boolean;
  /** @internal */
  matchesIgnoringCase(text: string): boolean;
  /**
   * The leftmost part of `text` that matches, with the earliest alternative preferred.
   * @internal
   */
  firstMatch(text: string): string | undefined;
  /**
   * Replaces every match within `text`. In `substitution`, `\1` stands for the first group.
   * @internal
   */
  replaceAll(text: string, substitution: string): string;
}

export type StringMatcher =
  | {
      readonly kind: 'exact' | 'prefix' | 'suffix' | 'contains';
      /** In lower case if `ignoreCase` is set. */
      readonly value: string;
      readonly ignoreCase: boolean;
    }
  | { readonly kind: 'regex'; readonly regex: Regex };

export type PathMatcher =
  | {
      /** `segments` is a prefix that must end at a slash or at the end of the path. */
      readonly kind: 'exact' | 'prefix' | 'segments';
      /** In lower case if `ignoreCase` is set. */
      readonly value: string;
      readonly ignoreCase: boolean;
    }
  | { readonly kind: 'regex'; readonly regex: Regex };

/** A condition on a header or a query parameter. */
export interface ValueMatcher {
  readonly name: string;
  readonly test:
    | StringMatcher
    | { readonly kind: 'present'; readonly present: boolean }
    /** Decimal 64-bit integers: `start` is in the range, `end` is not. */
    | { readonly kind: 'range'; readonly start: string; readonly end: string };
  readonly invert: boolean;
  readonly missingIsEmpty: boolean;
  /** @internal It is set if even a gRPC call's repeated header is tried line by line, as in Linkerd. */
  readonly eachLine?: true;
}
