/** The package's version, which control planes see as our user agent's. */
export const VERSION = '0.1.0';
