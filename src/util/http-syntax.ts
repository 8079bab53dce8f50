/** A method, or the name of a header or cookie (RFC 9110, section 5.6.2). */
export const TOKEN = /^[\w!#$%&'*+.^`|~-]+$/;
/** Finds what no header's value may have, in text that has a character for each byte. */
export const NOT_IN_VALUE = /[^\t -~\x80-\xff]/;
