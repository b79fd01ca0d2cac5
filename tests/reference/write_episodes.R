# Writes episodes.json. Run from this folder: Rscript write_episodes.R
library(survival)
library(jsonlite)

# Sums that change if any row does: each column alone, and weighted by the row's id and length.
sums <- function(rows, columns) {
  weight <- (rows$id %% 97 + 1) * (rows$tstop - rows$tstart)
  c(list(rows = nrow(rows)), lapply(rows[columns], function(x) {
    x <- as.double(x)
    c(sum(is.na(x)), sum(x, na.rm = TRUE), sum(x * weight, na.rm = TRUE))
  }))
}

rows <- tmerge(nafld1[c("id", "age", "male")], nafld1, id = id, death = event(futime, status))
rows <- tmerge(rows, subset(nafld3, event == "diabetes"), id = id, diabetes = tdc(days))
rows <- tmerge(rows, subset(nafld3, event == "MI"), id = id,
               MI = tdc(days), MI_count = cumtdc(days), MI_time = tdc(days, days))
rows <- tmerge(rows, subset(nafld2, test == "sbp"), id = id, sbp = tdc(days, value))
counts <- attr(rows, "tcount")
fit <- coxph(Surv(tstart, tstop, death) ~ age + male + diabetes + MI_count, rows)

cuts <- c(365, 1000, 3000)
bands <- survSplit(Surv(tstart, tstop, death) ~ ., rows, cut = cuts, episode = "band")
bands$band <- bands$band - 1

# The second clock: bands of the time since a subject's first stroke.
first <- aggregate(days ~ id, subset(nafld3, event == "stroke"), min)
since <- tmerge(nafld1[c("id", "age")], nafld1, id = id, death = event(futime, status))
since <- tmerge(since, first, id = id, a = tdc(days), b = tdc(days + 30), c = tdc(days + 365))
since$stroke_band <- since$a + since$b + since$c

outcome <- c("tstart", "tstop", "death")
cases <- list(
  merged = sums(rows, c(outcome, "age", "diabetes", "MI", "MI_count", "MI_time", "sbp")),
  counts = lapply(c(diabetes = "diabetes", MI = "MI", sbp = "sbp"), function(x) as.list(counts[x, ])),
  fit = list(coef = unname(coef(fit)), se = unname(sqrt(diag(vcov(fit))))),
  bands = sums(bands, c(outcome, "diabetes", "band")),
  since = sums(since, c(outcome, "stroke_band"))
)
write_json(list(survival = as.character(packageVersion("survival")), cases = cases),
           "episodes.json", auto_unbox = TRUE, digits = I(15), pretty = TRUE)
