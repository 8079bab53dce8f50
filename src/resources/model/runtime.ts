export type RuntimeValue =
  | string
  | number
  | boolean
  /** The denominator is 100, 10,000 or 1,000,000. */
  | { readonly numerator: number; readonly denominator: number };

/** One layer of runtime settings (RTDS). */
export interface RuntimeLayer {
  readonly name: string;
  /** The keys of nested objects are joined with dots. */
  readonly values: Readonly<Record<string, RuntimeValue | undefined>>;
}
