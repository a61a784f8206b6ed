// The browser gets this file only once it has a token.
if (!location.search) location.replace("./?signed-in");
