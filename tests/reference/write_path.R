# Writes path.json. Run from this folder: Rscript write_path.R
library(survival)
library(glmnet)
library(jsonlite)

tight <- list(thresh = 1e-18, maxit = 1e7, fdev = 0, epsnr = 1e-14, mxitnr = 1000)

# Weights and folds are functions of the row's position, so the tests can make them too.
case <- function(table, formula, x, y, ties, alpha = 1, weighted = FALSE, offset = NULL,
                 factor = rep(1, ncol(x)), standardise = TRUE) {
  position <- seq_len(nrow(x)) - 1
  arguments <- list(
    as.matrix(x), y, family = "cox", cox.ties = ties, alpha = alpha, offset = offset,
    weights = if (weighted) 0.5 + position %% 4, penalty.factor = factor,
    standardize = standardise, control = tight
  )
  fit <- do.call(glmnet, c(arguments, nlambda = 8, lambda.min.ratio = 0.005))
  cv <- do.call(cv.glmnet, c(arguments, list(lambda = fit$lambda, foldid = position %% 4 + 1)))
  fit <- cv$glmnet.fit # on a grid of its own, glmnet takes a ridge's first lambda as infinite
  list(
    table = table, formula = formula, ties = ties, l1_ratio = alpha, weighted = weighted,
    penalty_factor = factor, standardise = standardise, lambdas = fit$lambda,
    coef = unname(t(as.matrix(fit$beta))), explained = fit$dev.ratio,
    cv = cv$cvm, cv_se = cv$cvsd, best = cv$lambda.min, one_se = cv$lambda.1se
  )
}

columns <- veteran[c("trt", "karno", "diagtime", "age", "prior")]
right <- "Surv(time, status) ~ trt + karno + diagtime + age + prior"
y <- with(veteran, Surv(time, status))
cases <- list(
  breslow = case("veteran", right, columns, y, "breslow"),
  efron = case("veteran", right, columns, y, "efron"),
  elastic_net = case("veteran", right, columns, y, "efron", 0.3, TRUE, factor = c(0, 2, 1, 1, 3)),
  ridge = case("veteran", right, columns, y, "breslow", 0),
  unstandardised = case("veteran", right, columns, y, "breslow", 0.5, standardise = FALSE),
  strata_offset = case(
    "veteran", paste(right, "+ strata(celltype) + offset(age / 50)"), columns,
    stratifySurv(y, as.integer(veteran$celltype)), "breslow", offset = veteran$age / 50
  ),
  late_entry = case(
    "heart", "Surv(start, stop, event) ~ age + year + surgery", heart[c("age", "year", "surgery")],
    with(heart, Surv(start, stop, event)), "efron"
  )
)
write_json(
  list(glmnet = as.character(packageVersion("glmnet")), cases = cases),
  "path.json", auto_unbox = TRUE, digits = I(12)
)
